"""What one rank's blocks ask of the kernels, for the self-test."""

import math
from dataclasses import replace

import torch

from headrace.engine.checkpoints.blocks.weights import LinearSpec
from headrace.engine.checkpoints.gguf.tensor_types import INTEGER_FORMATS
from headrace.engine.checkpoints.quantization import Quantization
from headrace.engine.checkpoints.sharding import blocks_of
from headrace.engine.checkpoints.spec import DecoderSpec
from headrace.engine.worker.model.kinds import BLOCK_KINDS
from headrace.engine.worker.model.loader import weight_specs
from headrace.engine.worker.weights.int4_columns import plan_columns
from headrace.engine.worker.weights.packer import rounded_formats
from headrace.kernels.conversions import int4_format
from headrace.kernels.integer_weights import FOUR_BIT_FLOATS, IntegerFormat
from headrace.kernels.selftest import ExpertsShape, LinearShape, Shapes


def shapes_of(
    spec: DecoderSpec,
    max_sequences: int = Shapes.max_sequences,
    rank: int = 0,
    size: int = 1,
    *,
    quantization: str | None = None,
) -> Shapes:
    blocks = blocks_of(spec, rank, size)
    linears = [each for each in weight_specs(blocks).values() if isinstance(each, LinearSpec)]
    distinct = dict.fromkeys((_dense_shape(linear), linear.inputs.start) for linear in linears)
    shapes = Shapes(
        hidden_size=spec.hidden_size,
        vocab_size=spec.vocab_size,
        linears=tuple(_as_stored(shape, first_input, spec.quantization) for shape, first_input in distinct),
        attentions=(),
        max_sequences=max_sequences,
        weight_dtype=getattr(torch, spec.stored_dtype),
        int8=quantization == "int8" or (spec.quantization is not None and spec.quantization.method == "w8a8"),
        integer_formats=integer_formats(spec, quantization),
    )
    for block in blocks:
        shapes = BLOCK_KINDS[type(block)].add_shapes(block, shapes)
    return replace(shapes, experts=tuple(_experts_as_stored(each, spec.quantization) for each in shapes.experts))


def integer_formats(spec: DecoderSpec, quantization: str | None) -> tuple[IntegerFormat, ...]:
    """Those that the model's layers have in memory, the commonest first."""
    layers, output = rounded_formats(quantization, spec)
    if output:
        own = FOUR_BIT_FLOATS if spec.experts and spec.experts.is_mxfp4 else None
        if stored := spec.quantization:
            own = int4_format(stored.groups_of(spec.hidden_size)[1])
        return tuple(dict.fromkeys(filter(None, (layers, own, output))))
    return tuple(INTEGER_FORMATS[kind] for kind in (spec.gguf.weights if spec.gguf else ()) if kind in INTEGER_FORMATS)


def _dense_shape(linear: LinearSpec) -> LinearShape:
    outputs = linear.num_outputs // 2 if linear.activation else linear.num_outputs
    return LinearShape(
        outputs, len(linear.inputs), linear.parts[0].bias, linear.activation, is_precise=linear.is_precise
    )


def _experts_as_stored(shape: ExpertsShape, quantization: Quantization | None) -> ExpertsShape:
    return replace(shape, up=_as_stored(shape.up, 0, quantization), down=_as_stored(shape.down, 0, quantization))


def _as_stored(shape: LinearShape, first_input: int, quantization: Quantization | None) -> LinearShape:
    """With desc_act, a rank's share of each group is in the weights alone, so the columns are then an estimate."""
    if quantization is None or quantization.method == "w8a8" or shape.is_precise:
        return shape
    if quantization.method == "fp8":
        is_grouped = quantization.group_size > 0
        group_size = math.gcd(shape.inputs, first_input, quantization.group_size) if is_grouped else shape.inputs
        return replace(shape, group_size=group_size, is_fp8=True)
    inputs = torch.arange(first_input, first_input + shape.inputs)
    columns = plan_columns(inputs // quantization.group_size if quantization.group_size > 0 else inputs * 0)
    reordered = quantization.desc_act or columns.order is not None
    return replace(shape, inputs=len(columns.inputs), group_size=columns.group_size, reordered=reordered)
