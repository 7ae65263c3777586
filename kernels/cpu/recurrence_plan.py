"""The ops of the kernels that carry a state from token to token."""

from torch import Tensor

from headrace.kernels.cpu.codegen.pointers import Floats, check_width, pointer_fields
from headrace.kernels.cpu.ops import convolution, delta_rule
from headrace.kernels.cpu.ops.states import Scan
from headrace.kernels.cpu.runtime.program import Program
from headrace.kernels.interface import Batch, Convolution, DeltaRule


def add_convolution(program: Program, batch: Batch, layer: Convolution, x: Tensor, states: Tensor, out: Tensor) -> None:
    taps, channels = layer.weights.shape
    check_width(channels, x=x, out=out, bias=None if layer.bias is None else layer.bias[None])
    check_width((taps - 1) * channels, states=states)
    if out.data_ptr() == x.data_ptr():
        raise ValueError("a convolution cannot write over its input")
    op = convolution.Convolve(
        scan=_scan(program, batch, states, x, out),
        x=Floats(x),
        weights=Floats(layer.weights),
        bias=Floats(layer.bias),
        out=Floats(out),
        taps=taps,
        channels=channels,
        has_silu=layer.has_silu,
    )
    program.add(op, convolution.scratch_bytes(taps))


def add_delta_rule(
    program: Program, batch: Batch, layer: DeltaRule, qkv: Tensor, gates: Tensor, states: Tensor, out: Tensor
) -> None:
    if layer.num_value_heads % layer.num_key_heads:
        raise ValueError(f"{layer.num_value_heads} value heads cannot share {layer.num_key_heads} key heads evenly")
    value_size = layer.num_value_heads * layer.value_dim
    check_width(2 * layer.num_key_heads * layer.key_dim + value_size, qkv=qkv)
    check_width(2 * layer.num_value_heads, gates=gates)
    check_width(layer.num_value_heads, rates=layer.rates[None], rate_biases=layer.rate_biases[None])
    check_width(layer.key_dim * value_size, states=states)
    check_width(value_size, out=out)
    op = delta_rule.DeltaRuleOp(
        scan=_scan(program, batch, states, qkv, gates, out),
        qkv=Floats(qkv),
        gates=Floats(gates),
        rates=Floats(layer.rates),
        rate_biases=Floats(layer.rate_biases),
        out=Floats(out),
        num_key_heads=layer.num_key_heads,
        num_value_heads=layer.num_value_heads,
        key_dim=layer.key_dim,
        value_dim=layer.value_dim,
    )
    program.add(op, delta_rule.scratch_bytes(layer.key_dim))


def _scan(program: Program, batch: Batch, states: Tensor, *buffers: Tensor) -> Scan:
    program.limit(batch.tokens, min(map(len, (batch.positions, batch.slots, *buffers))))
    return Scan(
        sequences=program.live(batch.sequences, batch.query_starts[1:], batch.block_tables),
        **pointer_fields(Scan, batch),
        states=Floats(states),
        table_width=batch.block_tables.shape[1],
        state_size=states.shape[1],
    )
