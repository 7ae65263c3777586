"""The CPU kernels that carry a state, against the reference and against themselves in other steps."""

import math
import random
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from headrace.kernels.interface import BLOCK_SIZE, Convolution, DeltaRule
from support import kernel_cases as cases
from support.kernel_cases import noise, same_bits

CLOSE = {"atol": 2e-5, "rtol": 2e-5}
BLOCKS = 4
LENGTHS = [1, 2, BLOCK_SIZE, BLOCK_SIZE + 1, BLOCKS * BLOCK_SIZE - 3]


def delta_net(num_key_heads, num_value_heads, key_dim, value_dim):
    rates, rate_biases = noise(num_value_heads).abs() / 8, noise(num_value_heads, seed=1)
    return DeltaRule(num_key_heads, num_value_heads, key_dim, value_dim, rates, rate_biases)


LAYERS = {
    "four taps": Convolution(noise(4, 1101), None, has_silu=True),
    "three taps and a bias": Convolution(noise(3, 5), noise(5), has_silu=False),
    "one tap": Convolution(noise(1, 21), None, has_silu=True),
    "square heads": delta_net(2, 2, 128, 128),
    "shared ragged heads": delta_net(2, 6, 19, 75),
    "narrow heads": delta_net(1, 1, 3, 2),
}


def sizes(layer):
    """The widths of an input row, of an output row and of a state."""
    if isinstance(layer, Convolution):
        taps, channels = layer.weights.shape
        return channels, channels, (taps - 1) * channels
    values = layer.num_value_heads * layer.value_dim
    return 2 * layer.num_key_heads * layer.key_dim + values + 2 * layer.num_value_heads, values, layer.key_dim * values


def run_step(kernels, layer, states, tables, spans, rows):
    """A delta net's rows end with its gates."""
    batch, out = cases.make_batch(kernels, tables, spans), cases.blank(kernels, len(rows), sizes(layer)[1])
    if isinstance(layer, Convolution):
        kernels.convolve(batch, layer, cases.buffer_of(kernels, rows), states, out)
    else:
        qkv, gates = (cases.buffer_of(kernels, part) for part in rows.tensor_split([-2 * layer.num_value_heads], 1))
        kernels.delta_rule(batch, layer, qkv, gates, states, out)
    return cases.live_rows(out)


def poisoned_states(kernels, layer, num_slots):
    return kernels.allocate_states(num_slots, sizes(layer)[2]).fill_(math.nan)


def run_scan(kernels, layer, sequences, chunks):
    """Each step takes a chunk of one of these sizes from each sequence, whose one slot is written in place."""
    rng, states = random.Random(0), poisoned_states(kernels, layer, len(sequences))
    results = [torch.empty(0, sizes(layer)[1]) for _ in sequences]
    while pending := [i for i, rows in enumerate(sequences) if len(results[i]) < len(rows)]:
        rng.shuffle(pending)
        spans = [range(len(results[i]), min(len(results[i]) + rng.choice(chunks), len(sequences[i]))) for i in pending]
        rows = torch.cat([sequences[i][span] for i, span in zip(pending, spans, strict=True)])
        out = run_step(kernels, layer, states, [[i] * BLOCKS for i in pending], spans, rows)
        for i, result in zip(pending, out.split([len(span) for span in spans]), strict=True):
            results[i] = torch.cat([results[i], result])
    return torch.cat(results)


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_a_scan_matches_the_reference_and_ignores_its_steps(cpu, one_thread, reference, layer):
    sequences = [0.5 + noise(length, sizes(layer)[0], seed=length) for length in LENGTHS]
    whole = run_scan(one_thread, layer, sequences, chunks=[100])
    assert_close(whole, run_scan(reference, layer, sequences, chunks=[100]), **CLOSE)
    assert same_bits(run_scan(cpu, layer, sequences, chunks=[0, 1, 2, 5, 16, 31]), whole)
    assert same_bits(run_scan(cpu, layer, sequences[-1:], chunks=[1]), whole[-LENGTHS[-1] :])


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_sequences_go_on_from_a_snapshot_and_leave_it_as_it_was(cpu, layer):
    rows, states, rest = noise(40, sizes(layer)[0]), poisoned_states(cpu, layer, 5), range(2 * BLOCK_SIZE, 40)
    whole = run_step(cpu, layer, states, [[-1, 1, 2]], [range(40)], rows)
    snapshot = states[1].clone()
    resumed = run_step(cpu, layer, states, [[-1, 1, 3], [-1, 1, -1]], [rest, rest], rows[rest].repeat(2, 1))
    assert same_bits(resumed, whole[rest].repeat(2, 1))
    assert same_bits(states[1], snapshot)
    assert same_bits(states[3], states[2])
    assert states[[0, 4]].isnan().all()


def test_the_delta_rule_holds_for_extreme_gates_and_empty_keys(cpu, reference):
    layer = replace(LAYERS["narrow heads"], rates=torch.tensor([16.0]))
    rows = noise(12, sizes(layer)[0])
    rows[:, -2] = torch.tensor([-1e4, -90, -20, 0, 4, 5.5, 30, 90, 1e4, math.inf, -math.inf, 0])
    rows[:, -1] = rows[:, -2].flip(0)
    rows[3, :6] = 0
    assert_close(*(run_scan(kernels, layer, [rows], chunks=[12]) for kernels in (cpu, reference)), **CLOSE)


@pytest.mark.parametrize("name", ["three taps and a bias", "narrow heads"])
def test_states_of_another_size_are_refused(cpu, name):
    layer = LAYERS[name]
    with pytest.raises(ValueError, match="states must be"):
        run_step(cpu, layer, cpu.allocate_states(1, 4), [[0]], [range(1)], noise(1, sizes(layer)[0]))
