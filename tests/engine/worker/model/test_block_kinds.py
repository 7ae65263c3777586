"""A new kind of block needs its spec and its calls, and no change to the loader, the decoder or the self-test."""

from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.engine.checkpoints import sharding
from headrace.engine.checkpoints.blocks.base import ResidualSpec
from headrace.engine.checkpoints.blocks.weights import NormSpec
from headrace.engine.checkpoints.transformer import Architecture
from headrace.engine.worker.model import decoder, shapes
from headrace.engine.worker.model.kinds import BLOCK_KINDS
from support.checkpoints import write_tiny_llama
from support.steps import BACK_ENDS, generate, load_oracle, open_runner, oracle_logits, random_prompt

HIDDEN = 64


@dataclass(frozen=True, kw_only=True)
class AdapterSpec(ResidualSpec):
    """stream += linear(gelu(norm(stream)))"""

    def weights(self):
        return self.outer_weights(self.hidden_size, range(self.hidden_size))


def adapter_calls(spec, weights, context):
    normed = yield from context.begin_block(weights["norm"])
    yield partial(context.kernels.gelu, context.rows, normed)
    yield from context.end_block(normed, weights)


class WithAdapters(Architecture):
    def layer(self, spec, index):
        norm = NormSpec(f"adapters.{index}.norm", HIDDEN, "rms", 1e-6)
        options = {"out": f"adapters.{index}.out", "out_bias": False, "out_norm": None, "is_transposed": False}
        return [*super().layer(spec, index), AdapterSpec(hidden_size=HIDDEN, norm=norm, **options)]


@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_a_family_with_a_block_of_its_own(tmp_path, monkeypatch, kernels):
    kind = SimpleNamespace(calls=adapter_calls, add_shapes=lambda spec, found: replace(found, gelu_width=HIDDEN))
    for module in (decoder, shapes):
        monkeypatch.setattr(module, "BLOCK_KINDS", {**BLOCK_KINDS, AdapterSpec: kind})
    monkeypatch.setattr(sharding, "ARCHITECTURES", {"llama": WithAdapters()})

    path = write_tiny_llama(tmp_path, dtype=torch.float32) / "model.safetensors"
    oracle, tensors = load_oracle(tmp_path), {name: tensor.clone() for name, tensor in load_file(path).items()}
    draw = torch.Generator().manual_seed(0)
    for index, layer in enumerate(oracle.model.layers):
        norm, out = torch.rand(HIDDEN, generator=draw), torch.randn(HIDDEN, HIDDEN, generator=draw) / 8
        tensors |= {f"adapters.{index}.norm.weight": norm, f"adapters.{index}.out.weight": out}
        layer.register_forward_hook(partial(add_adapter, norm, out))
    save_file(tensors, path)

    prompt = random_prompt(40)
    (answer,), (logits,) = generate(open_runner(tmp_path, kernels=kernels, max_batch_tokens=29), [prompt], 3)
    torch.testing.assert_close(logits, oracle_logits(oracle, prompt, answer), atol=2e-4, rtol=0)


def add_adapter(norm, out, layer, inputs, stream):
    normed = torch.nn.functional.rms_norm(stream, (HIDDEN,), norm, 1e-6)
    return stream + torch.nn.functional.gelu(normed, approximate="tanh") @ out.T
