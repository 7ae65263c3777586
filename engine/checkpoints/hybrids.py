"""Families in which most layers keep a recurrent state, and the others attend."""

from dataclasses import dataclass

from headrace.engine.checkpoints.blocks.base import BlockSpec
from headrace.engine.checkpoints.blocks.recurrent import DeltaNetSpec, ShortConvolutionSpec
from headrace.engine.checkpoints.blocks.weights import NormSpec
from headrace.engine.checkpoints.spec import DecoderSpec, Recurrence
from headrace.engine.checkpoints.transformer import Architecture


@dataclass(frozen=True, kw_only=True)
class Hybrid(Architecture):
    def layer(self, spec: DecoderSpec, index: int) -> list[BlockSpec]:
        if spec.recurrence and index in spec.recurrence.layers:
            return [self._recurrent(spec, spec.recurrence, self.prefix(index)), self.feed_forward(spec, index)]
        return super().layer(spec, index)

    def _recurrent(self, spec: DecoderSpec, recurrence: Recurrence, layer: str) -> BlockSpec:
        norm = self.norm_spec(spec, layer, self.names.attention_norm)
        if heads := recurrence.delta_heads:
            prefix = layer + "linear_attn."
            return DeltaNetSpec(
                hidden_size=spec.hidden_size,
                norm=norm,
                prefix=prefix,
                heads=heads,
                taps=recurrence.taps,
                head_norm=NormSpec(prefix + "norm", heads.value_dim, "rms", spec.norm_eps),  # no 1 is added to this one
                out=prefix + "out_proj",
            )
        return ShortConvolutionSpec(
            hidden_size=spec.hidden_size,
            norm=norm,
            prefix=layer + "conv.",
            taps=recurrence.taps,
            out=layer + "conv.out_proj",
            out_bias=recurrence.has_biases,
        )
