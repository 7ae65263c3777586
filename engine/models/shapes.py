"""What the decoder asks of the kernels for one rank of a model, for the self-test."""

from headrace.engine.models.layers import shard_of
from headrace.engine.models.quantization import GROUP_UNIT
from headrace.engine.models.spec import DecoderSpec
from headrace.kernels.interface import Activation
from headrace.kernels.selftest import AttentionShape, LinearShape, Shapes


def shapes_of(spec: DecoderSpec, max_sequences: int = Shapes.max_sequences, rank: int = 0, size: int = 1) -> Shapes:
    shard, hidden = shard_of(spec, rank, size), spec.hidden_size
    query_size, kv_size = len(shard.heads) * spec.head_dim, len(shard.kv_heads) * spec.head_dim

    def linear(outputs: int, inputs: int, bias: bool, activation: Activation | None = None) -> LinearShape:
        if spec.quantization is None:
            return LinearShape(outputs, inputs, bias, activation)
        group_size = spec.quantization.group_size if spec.quantization.group_size > 0 else GROUP_UNIT
        return LinearShape(outputs, inputs, bias, activation, group_size, reordered=inputs % group_size != 0)

    return Shapes(
        hidden_size=hidden,
        vocab_size=spec.vocab_size,
        linears=(
            linear(query_size + 2 * kv_size, hidden, spec.attention_bias),
            linear(hidden, query_size, spec.attention_bias and rank == 0),
            linear(len(shard.channels), hidden, spec.mlp_bias, "silu"),
            linear(hidden, len(shard.channels), spec.mlp_bias and rank == 0),
        ),
        attentions=(AttentionShape(len(shard.heads), len(shard.kv_heads), spec.head_dim),),
        max_sequences=max_sequences,
        norm_eps=spec.norm_eps,
    )
