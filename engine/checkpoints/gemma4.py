"""Gemma 4's list of blocks."""

from dataclasses import dataclass, replace

from headrace.engine.checkpoints.blocks.attention import AttentionSpec
from headrace.engine.checkpoints.blocks.base import BlockSpec
from headrace.engine.checkpoints.blocks.experts import SideExpertsSpec
from headrace.engine.checkpoints.blocks.layer_inputs import LayerEndSpec, LayerInputsSpec
from headrace.engine.checkpoints.spec import DecoderSpec
from headrace.engine.checkpoints.transformer import ROOT, Architecture


@dataclass(frozen=True, kw_only=True)
class Gemma4(Architecture):
    def blocks(self, spec: DecoderSpec) -> list[BlockSpec]:
        embedding, *rest = super().blocks(spec)
        if not spec.layer_input_size:
            return [embedding, *rest]
        layer_inputs = LayerInputsSpec(
            hidden_size=spec.hidden_size,
            names=(ROOT + "embed_tokens_per_layer",),
            vocab_size=spec.vocab_size,
            num_layers=spec.num_layers,
            projection=ROOT + "per_layer_model_projection",
            norm=self.norm_spec(spec, ROOT, "per_layer_projection_norm", spec.layer_input_size),
        )
        return [embedding, layer_inputs, *rest]

    def layer(self, spec: DecoderSpec, index: int) -> list[BlockSpec]:
        width = spec.layer_input_size or 0
        end = LayerEndSpec(
            hidden_size=spec.hidden_size,
            layer=self.prefix(index),
            columns=range(index * width, (index + 1) * width),
            out_norm=self.norm_spec(spec, self.prefix(index), "post_per_layer_input_norm"),
        )
        return [*super().layer(spec, index), end]

    def attention(self, spec: DecoderSpec, index: int) -> AttentionSpec:
        attention, is_windowed = super().attention(spec, index), index in spec.window_layers
        q, k, v = attention.qkv
        # A layer without keys of its own reads those of the last layer of its kind that has some.
        alike = [other for other in range(index + 1) if (other in spec.window_layers) == is_windowed]
        owner = max(other for other in alike if other not in spec.borrowing_layers)
        return replace(
            attention,
            qkv=(q, k, None if spec.keys_are_values and not is_windowed else v) if owner == index else (q, None, None),
            norms_values=owner == index,
            cache_name=self.prefix(owner),
        )

    def feed_forward(self, spec: DecoderSpec, index: int) -> BlockSpec:
        mlp, layer = self.mlp(spec, index), self.prefix(index)
        if spec.doubles_borrowing_mlps and index in spec.borrowing_layers:
            mlp = replace(mlp, num_channels=2 * mlp.num_channels)
        if not spec.experts:
            return mlp
        return SideExpertsSpec(
            hidden_size=spec.hidden_size,
            layer=layer,
            names=self.names.experts,
            sizes=spec.experts,
            norm=self.norm_spec(spec, layer, "pre_feedforward_layernorm"),
            activation=spec.activation,
            shared=mlp,
            router_scale=layer + "router.scale",
            experts_norm=self.norm_spec(spec, layer, "pre_feedforward_layernorm_2"),
            branch_norms=(
                self.norm_spec(spec, layer, "post_feedforward_layernorm_1"),
                self.norm_spec(spec, layer, "post_feedforward_layernorm_2"),
            ),
        )
