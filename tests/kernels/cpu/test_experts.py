"""Routing and experts on the CPU, against the reference and against themselves in other company."""

import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from headrace.kernels.interface import Count, Router, Routes
from headrace.kernels.layer_weights import MXFP4_GROUP, Mxfp4Weight, Weight
from headrace.kernels.reference import widen_mxfp4
from support import kernel_cases as cases
from support.kernel_cases import noise, random_weight, same_bits

EXPERTS, PER_TOKEN = 10, 3
GAINS, BIAS = 1 + noise(EXPERTS, seed=5) / 8, noise(EXPERTS, seed=6) / 4
ROUTERS = {
    "softmax": Router("softmax", False, GAINS),
    "normalised softmax": Router("softmax", True, GAINS),
    "sigmoid": Router("sigmoid", True, GAINS, BIAS),
    "groups": Router("sigmoid", False, GAINS, BIAS - 1, num_groups=5, top_groups=2),
}


def random_mxfp4(outputs, inputs, *, bias=False, seed=1):
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(256, (outputs, inputs // 2), generator=generator, dtype=torch.uint8)
    exponents = torch.randint(120, 124, (outputs, inputs // MXFP4_GROUP), generator=generator, dtype=torch.uint8)
    return Mxfp4Weight(codes, exponents, noise(outputs, seed=seed + 100) if bias else None)


def reordered_int4(outputs, inputs, *, bias, seed):
    """A gate and its up have neighbouring seeds, and share an order that is no other expert's."""
    weight = cases.random_int4(outputs, inputs, 32, padding=-inputs % 32, bias=bias, seed=seed)
    return replace(weight, order=weight.order.roll(seed // 2))


def sometimes_reordered_int4(outputs, inputs, *, bias, seed):
    weight = reordered_int4(outputs, inputs, bias=bias, seed=seed)
    return weight if seed // 2 % 3 else replace(weight, order=None)


def dense(dtype):
    return lambda outputs, inputs, **options: random_weight(outputs, inputs, dtype, **options)


# How to make a layer, the hidden size, an expert's width, and the tolerance.
KINDS = {
    "bfloat16": (dense(torch.bfloat16), 801, 37, 2e-5),
    "float16": (dense(torch.float16), 45, 70, 2e-5),
    "float32": (dense(torch.float32), 19, 3, 2e-5),
    "int8": (cases.random_int8, 45, 70, 2e-3),
    "int4": (lambda outputs, inputs, **options: cases.random_int4(outputs, inputs, 32, **options), 96, 32, 2e-5),
    "reordered int4": (reordered_int4, 45, 70, 2e-5),
    "partly reordered int4": (sometimes_reordered_int4, 64, 32, 2e-5),
    "mxfp4": (random_mxfp4, 416, 96, 1e-4),
}


def packed_experts(kernels, kind, held=range(EXPERTS)):
    """Every other expert has biases."""
    make, hidden, width, _ = KINDS[kind]
    ups = ([make(width, hidden, bias=i % 2 == 1, seed=2 * i + side) for side in range(2)] for i in held)
    downs = ([make(hidden, width, bias=i % 2 == 1, seed=50 + 2 * i)] for i in held)
    return kernels.pack_experts(ups, len(held)), kernels.pack_experts(downs, len(held))


def random_routes(rows):
    """Every token chooses expert 4, and none expert 7."""
    tastes = noise(rows, EXPERTS, seed=7)
    tastes[:, 4], tastes[:, 7] = tastes.amax(1).clamp(max=1), -100
    return Routes(tastes.topk(PER_TOKEN).indices.int(), noise(rows, PER_TOKEN, seed=8).abs())


def run_experts(kernels, matrices, x, routes, rows=slice(None), first=0, activation="silu"):
    x, chosen = x[rows], Routes(routes.experts[rows], routes.shares[rows])
    out = cases.blank(kernels, *x.shape)
    kernels.run_experts(Count(len(x)), cases.buffer_of(kernels, x), chosen, first, *matrices, activation, out)
    return cases.live_rows(out)


def run_route(kernels, logits, router, per_token=PER_TOKEN):
    shares = cases.blank(kernels, len(logits), per_token)
    routes = Routes(torch.zeros(shares.shape, dtype=torch.int32), shares)
    kernels.route(Count(len(logits)), cases.buffer_of(kernels, logits), router, routes)
    return routes.experts[: len(logits)], cases.live_rows(shares)


@pytest.mark.parametrize("router", ROUTERS.values(), ids=ROUTERS)
def test_routes_match_the_reference_and_ignore_their_company(cpu, reference, router):
    logits = 2 * noise(50, EXPERTS)
    logits[:20] = logits[:20].round()  # ties
    experts, shares = run_route(cpu, logits, router)
    assert_close((experts, shares), run_route(reference, logits, router))
    assert same_bits(run_route(cpu, logits[33:34], router)[1], shares[33:34])


@pytest.mark.parametrize("router", ROUTERS.values(), ids=ROUTERS)
@pytest.mark.parametrize("per_token", [PER_TOKEN, EXPERTS])
def test_routes_are_distinct_experts_whatever_the_logits(cpu, router, per_token):
    logits = noise(5, EXPERTS)
    logits[0], logits[1], logits[2], logits[3, 5] = math.nan, -math.inf, math.inf, math.nan
    experts, shares = run_route(cpu, logits, router, per_token)
    assert all(len(set(row) & set(range(EXPERTS))) == per_token for row in experts.tolist())
    assert shares.isnan().any(1)[[0, 3, 4]].tolist() == [True, True, False]


@pytest.mark.parametrize("kind", KINDS)
def test_experts_match_the_reference_and_ignore_their_company(cpu, one_thread, reference, kind):
    _, hidden, _, tolerance = KINDS[kind]
    x, routes, matrices = noise(130, hidden), random_routes(130), packed_experts(cpu, kind)
    whole = run_experts(one_thread, matrices, x, routes)
    theirs = run_experts(reference, packed_experts(reference, kind), x, routes)
    assert_close(whole, theirs, atol=tolerance, rtol=tolerance)
    for count in [*range(15), 33, 65]:
        rows = slice(count, 2 * count)
        assert same_bits(run_experts(cpu, matrices, x, routes, rows), whole[rows])


@pytest.mark.parametrize("activation", ["gelu_tanh", "clamped_silu"])
@pytest.mark.parametrize("held", [range(3, 6), range(7, 8)], ids=["some chosen", "none chosen"])
def test_a_rank_adds_only_its_own_experts(cpu, reference, activation, held):
    x, routes = 6 * noise(20, 45), random_routes(20)
    ours, theirs = (
        run_experts(each, packed_experts(each, "float16", held), x, routes, first=held.start, activation=activation)
        for each in (cpu, reference)
    )
    assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_mxfp4_is_widened_exactly_and_stays_packed(cpu):
    layer = random_mxfp4(64, 64)
    layer.exponents[:4, 0] = torch.tensor([30, 100, 127, 200])
    stored, widened = cpu.pack_experts([[layer]], 1), cpu.pack_experts([[Weight(widen_mxfp4(layer))]], 1)
    assert stored.weights.nbytes == layer.codes.nbytes + layer.exponents.nbytes
    up = cpu.pack_experts([[random_weight(64, 64, seed=seed) for seed in range(2)]], 1)
    x, routes = noise(9, 64), Routes(torch.zeros(9, 1, dtype=torch.int32), torch.ones(9, 1))
    assert same_bits(*(run_experts(cpu, (up, down), x, routes) for down in (stored, widened)))


def test_a_recorded_layer_follows_each_steps_routes(cpu):
    matrices, rows, router = packed_experts(cpu, "int8"), Count(), ROUTERS["sigmoid"]
    x, logits, out, routes = noise(40, 45), torch.empty(40, EXPERTS), torch.empty(40, 45), random_routes(40)

    def forward():
        cpu.route(rows, logits, router, routes)
        cpu.run_experts(rows, x, routes, 0, *matrices, "silu", out)

    replay = cpu.record(forward)
    for rows.value in (40, 1, 0, 9):
        logits.copy_(noise(40, EXPERTS, seed=rows.value))
        replay()
        live = slice(rows.value)
        assert same_bits(out[live], run_experts(cpu, matrices, x, Routes(*run_route(cpu, logits, router)), live))


@pytest.mark.parametrize(
    "layers",
    [
        [],
        [random_weight(8, 8)],
        [random_weight(8, 8)] * 3,
        [random_weight(8, 8), random_weight(8, 16)],
        [random_weight(2, 8), random_weight(3, 8)],
        [random_weight(8, 8), random_weight(8, 8, torch.float16)],
    ],
    ids=["none", "too few", "too many", "other inputs", "other outputs", "another type"],
)
def test_experts_must_be_as_many_as_announced_and_alike(cpu, layers):
    with pytest.raises(ValueError, match="2 experts of one kind and shape"):
        cpu.pack_experts(([layer] for layer in layers), 2)


def test_experts_and_plain_layers_cannot_be_mistaken_for_each_other(cpu):
    (up, down), x = packed_experts(cpu, "float32"), noise(2, 19)
    with pytest.raises(ValueError, match="only `run_experts`"):
        cpu.gated_linear(Count(2), x, up, "silu", torch.empty(2, 3))
    for matrices in ((down, up), (up, cpu.pack(random_weight(19, 3)))):
        with pytest.raises(ValueError, match="of the same experts"):
            run_experts(cpu, matrices, x, random_routes(2))
