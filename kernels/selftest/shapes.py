"""The sizes and options with which a model calls the kernels."""

from dataclasses import dataclass

import torch

from headrace.kernels.interface import Activation


@dataclass(frozen=True)
class LinearShape:
    outputs: int  # for a gated layer, those of one half
    inputs: int
    bias: bool = False
    activation: Activation | None = None  # set for a gated layer
    group_size: int | None = None  # set for an int4 layer
    reordered: bool = False  # an int4 layer whose columns have an `order`


@dataclass(frozen=True)
class AttentionShape:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rotary_dims: int | None = None  # None: the whole head
    scale: float | None = None  # None: head_dim ** -0.5
    interleaved: bool = False
    head_norms: bool = False
    window: int | None = None
    soft_cap: float | None = None


@dataclass(frozen=True)
class Shapes:
    """The embedding and the head are dense, [table_rows or vocab_size, hidden_size], and not listed in `linears`."""

    hidden_size: int
    vocab_size: int
    linears: tuple[LinearShape, ...]
    attentions: tuple[AttentionShape, ...]  # one for each kind of layer
    max_sequences: int = 256  # in a step, and so the most rows of logits
    norm_eps: float = 1e-6
    embedding_scale: float = 1.0
    weight_dtype: torch.dtype = torch.bfloat16  # as stored, which matters to a back end that computes in float32
    table_rows: int | None = None  # for a rank that holds part of the vocabulary
    layer_norms: bool = False  # in place of RMS norms
    gelu_width: int | None = None  # set for an MLP without a gate
    logit_cap: float | None = None
    int8: bool = False  # the head and the layers without a group size are rounded to it at load
