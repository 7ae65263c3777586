"""Routing and experts in Triton, under the interpreter where there is no card."""

import dataclasses
import math

import pytest
import torch

from headrace.kernels.cuda import TritonKernels, experts
from headrace.kernels.interface import Count, Router, Routes
from headrace.kernels.layer_weights import Mxfp4Weight
from headrace.kernels.reference import ReferenceKernels
from support import kernel_cases as cases
from support.triton_interpreter import DEVICE, DTYPES, tensor_core_dots

EXPERTS, PER_TOKEN = 10, 3
FORMATS = ["dense", "int8", "int4", "reordered", "mxfp4"]
TOLERANCES = {torch.float32: 2e-5, torch.float16: 8e-3, torch.bfloat16: 6e-2}


def router_of(experts, scoring, normalises=True, groups=(1, 1)):
    gains, bias = ((cases.noise(experts, seed=seed) / 8).to(DEVICE) for seed in (1, 2))
    return Router(scoring, normalises, 1 + gains, bias if scoring == "sigmoid" else None, *groups)


def run_route(kernels, logits, router):
    shares = cases.blank(kernels, len(logits), PER_TOKEN).float()
    routes = Routes(torch.full_like(shares, -7, dtype=torch.int32), shares)
    kernels.route(Count(len(logits)), logits.to(DEVICE), router, routes)
    assert (routes.experts[len(logits) :] == -7).all()
    return routes.experts[: len(logits)].cpu(), cases.live_rows(shares)


ROUTERS = {
    "softmax": router_of(EXPERTS, "softmax"),
    "unnormalised": router_of(EXPERTS, "softmax", normalises=False),
    "sigmoid": router_of(EXPERTS, "sigmoid"),
    "groups": router_of(15, "sigmoid", groups=(5, 2)),
    "tied groups": router_of(15, "softmax", groups=(3, 1)),
}


@pytest.mark.parametrize("router", ROUTERS.values(), ids=ROUTERS)
def test_routes_match_the_reference_with_ties_to_the_lower_index(router):
    kernels, logits = TritonKernels(DEVICE, DTYPES[0]), cases.noise(5, len(router.gains))
    logits[0], logits[1], logits[2] = 0, logits[1].round(), 20 * logits[2]
    chosen, shares = run_route(kernels, logits, router)
    torch.testing.assert_close((chosen, shares), run_route(ReferenceKernels(DEVICE), logits, router))
    assert cases.same_bits(run_route(kernels, logits[-1:], router)[1], shares[-1:])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["softmax", "groups", "tied groups"])
def test_routes_are_distinct_and_exist_whatever_the_logits(name):
    router = ROUTERS[name]
    logits = torch.tensor([[math.nan], [-math.inf], [math.inf], [1]]).repeat(1, len(router.gains))
    logits[3, 4] = math.nan
    chosen, shares = run_route(TritonKernels(DEVICE, DTYPES[0]), logits, router)
    for row in chosen.tolist():
        assert len(set(row) & set(range(len(router.gains)))) == PER_TOKEN
    assert shares[[0, 3]].isnan().any(1).all()


def random_layer(kind, outputs, inputs, seed, expert):
    if kind == "dense":
        return cases.random_weight(outputs, inputs, torch.float16, bias=True, seed=seed)
    if kind == "int8":
        return cases.random_int8(outputs, inputs, seed=seed)
    if kind == "mxfp4":
        like = cases.random_int4(outputs, inputs, 32, bias=True, seed=seed)
        return Mxfp4Weight(like.codes, 120 + like.zeros % 4, like.bias)
    layer = cases.random_int4(outputs, inputs, 32, padding=32 if kind == "reordered" else None, seed=seed)
    return layer if layer.order is None else dataclasses.replace(layer, order=layer.order.roll(expert))


class Layer:
    """The experts that one rank holds, with widths that fill no tile."""

    def __init__(self, kind, held=range(EXPERTS), hidden=None):
        self.held, self.hidden = held, hidden or (136 if kind in ("dense", "int8") else 160)
        channels = 44 if kind in ("dense", "int8") else 32
        self.ups = [[random_layer(kind, channels, self.hidden, 3 * e + half, e) for half in (0, 1)] for e in held]
        self.downs = [[random_layer(kind, self.hidden, channels, 3 * e + 2, e)] for e in held]

    def pack(self, kernels):
        return [kernels.pack_experts(iter(layers), len(self.held)) for layers in (self.ups, self.downs)]

    def tokens(self, count):
        """Expert 4 is every token's choice, and expert 5 is nobody's."""
        tastes = cases.noise(count, EXPERTS, seed=7)
        tastes[:, 4], tastes[:, 5] = 1.5 + tastes[:, 4].abs(), -math.inf
        return cases.noise(count, self.hidden), tastes.topk(PER_TOKEN).indices, tastes[:, :PER_TOKEN].sigmoid()

    def run(self, kernels, x, chosen, shares, activation="silu", stacks=None):
        out = cases.blank(kernels, *x.shape)
        spare = torch.full((cases.SPARE_ROWS, PER_TOKEN), self.held.start)
        routes = Routes(torch.cat([chosen, spare]).int().to(DEVICE), torch.cat([shares, spare]).to(DEVICE))
        up, down = stacks or self.pack(kernels)
        kernels.run_experts(Count(len(x)), cases.buffer_of(kernels, x), routes, self.held[0], up, down, activation, out)
        return cases.live_rows(out)

    def check(self, kernels, *tokens, **options):
        ours, tolerance = self.run(kernels, *tokens, **options), TOLERANCES[kernels.dtype]
        theirs = self.run(ReferenceKernels(DEVICE, kernels.dtype), *tokens, **options)
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance * float(theirs.std()))
        return ours


@pytest.mark.parametrize("kind", FORMATS)
def test_a_rank_runs_only_its_own_experts(kind):
    layer = Layer(kind, held=range(3, 6))
    x, chosen, shares = layer.tokens(4)
    chosen[0], chosen[1] = torch.tensor([2, 6, 9]), torch.tensor([3, 0, 4])
    activation = {"mxfp4": "clamped_silu", "int8": "gelu_tanh"}.get(kind, "silu")
    assert not layer.check(TritonKernels(DEVICE, DTYPES[1]), 3 * x, chosen, shares, activation=activation)[0].any()


def check_invariance(layer, dtype, tokens):
    kernels, (x, chosen, shares) = TritonKernels(DEVICE, dtype), layer.tokens(tokens)
    with tensor_core_dots():
        together = layer.check(kernels, x, chosen, shares)
        for rows in (slice(-1, None), slice(1, 20)):
            assert cases.same_bits(layer.run(kernels, x[rows], chosen[rows], shares[rows]), together[rows])


def test_a_token_has_the_same_bits_alone_and_in_a_crowd(monkeypatch):
    monkeypatch.setattr(experts, "_BLOCK", 64)  # so that grouping takes several turns
    check_invariance(Layer("dense", held=range(4, 6), hidden=24), DTYPES[0], 35)


@pytest.mark.full
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_has_the_same_bits_in_every_tile(kind, dtype):
    check_invariance(Layer(kind), dtype, 140)


@pytest.mark.parametrize("kind", FORMATS)
def test_unpacked_stacks_serve_the_reference(kind):
    kernels, reference, layer = TritonKernels(DEVICE, DTYPES[1]), ReferenceKernels(DEVICE, DTYPES[1]), Layer(kind)
    tokens, unpacked = layer.tokens(30), [kernels.unpack(stack) for stack in layer.pack(kernels)]
    assert cases.same_bits(layer.run(reference, *tokens, stacks=unpacked), layer.run(reference, *tokens))


def test_some_experts_may_lack_the_order_that_others_have():
    layer = Layer("int4", held=range(3, 5), hidden=64)
    order = torch.arange(64, dtype=torch.int32).flip(0)
    layer.ups[0] = [dataclasses.replace(half, order=order) for half in layer.ups[0]]
    x, _, shares = layer.tokens(1)
    layer.check(TritonKernels(DEVICE, DTYPES[1]), x, torch.tensor([[4, 3, 0]]), shares)


def test_mxfp4_stays_packed():
    layer = random_layer("mxfp4", 8, 256, 0, 0)
    stack = TritonKernels(DEVICE, DTYPES[1]).pack_experts([[layer]] * 2, 2).matrices
    assert stack.words.nbytes + stack.exponents.nbytes == 2 * (layer.codes.nbytes + layer.exponents.nbytes)


def test_stacks_and_plain_layers_are_not_mistaken_for_each_other():
    kernels, layer = TritonKernels(DEVICE, DTYPES[0]), Layer("dense", held=range(2))
    x = cases.blank(kernels, 1, layer.hidden)
    with pytest.raises(TypeError, match="no linear layer"):
        kernels.linear(Count(1), x, layer.pack(kernels)[0], x)
    with pytest.raises(TypeError, match="pack_experts"):
        layer.run(kernels, *layer.tokens(1), stacks=[kernels.pack(layer.downs[0][0])] * 2)
    with pytest.raises(ValueError, match="shorter"):
        kernels.pack_experts(layer.downs, 3)
