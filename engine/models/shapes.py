"""What the decoder asks of the kernels for one model, for the self-test."""

from headrace.engine.models.spec import DecoderSpec
from headrace.kernels.selftest import AttentionShape, LinearShape, Shapes


def shapes_of(spec: DecoderSpec, max_sequences: int = Shapes.max_sequences) -> Shapes:
    hidden, intermediate = spec.hidden_size, spec.intermediate_size
    query_size, kv_size = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
    return Shapes(
        hidden_size=hidden,
        vocab_size=spec.vocab_size,
        linears=(
            LinearShape(query_size + 2 * kv_size, hidden, spec.attention_bias),
            LinearShape(hidden, query_size, spec.attention_bias),
            LinearShape(intermediate, hidden, spec.mlp_bias, activation="silu"),
            LinearShape(hidden, intermediate, spec.mlp_bias),
        ),
        attentions=(AttentionShape(spec.num_heads, spec.num_kv_heads, spec.head_dim),),
        max_sequences=max_sequences,
        norm_eps=spec.norm_eps,
    )
