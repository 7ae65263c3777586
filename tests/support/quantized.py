"""AWQ and GPTQ checkpoints, made from a dense one by rounding to the nearest code."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

AWQ_ELEMENTS = (0, 2, 4, 6, 1, 3, 5, 7)  # that the nibbles of a word hold, lowest first


@dataclass(frozen=True)
class Rounded:
    """A layer before it is packed."""

    codes: torch.Tensor  # [outputs, inputs] uint8
    zeros: torch.Tensor  # [outputs, groups] uint8
    scales: torch.Tensor  # [outputs, groups] float16
    g_idx: torch.Tensor  # [inputs]

    def dequantized(self):
        """Exact in float32."""
        return self.codes.float().sub_(_picked(self.zeros, self.g_idx)).mul_(_picked(self.scales, self.g_idx))


def round_to_int4(matrix, group_size, *, desc_act=False, sym=False):
    """Layers of one width are shuffled alike, as desc_act shuffles those that share an input."""
    outputs, inputs = matrix.shape
    size = inputs if group_size == -1 else group_size
    g_idx = torch.arange(inputs) // size
    if desc_act:
        g_idx = g_idx[torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))]
    matrix = matrix.float()
    grouped = torch.nn.functional.pad(_picked(matrix, g_idx.argsort()), (0, -inputs % size)).view(outputs, -1, size)
    low, high = grouped.amin(-1).clamp(max=0), grouped.amax(-1).clamp(min=0)
    scales = ((2 * torch.maximum(-low, high) if sym else high - low) / 15).clamp(min=1e-6).half()
    # GPTQ's first format cannot hold a zero of 0.
    zeros = torch.full_like(low, 8) if sym else (-low / scales).round().clamp(1, 15)
    codes = (matrix / _picked(scales, g_idx)).round_().add_(_picked(zeros, g_idx)).clamp_(0, 15)
    return Rounded(codes.byte(), zeros.byte(), scales, g_idx)


def pack_layer(layer, method):
    """The tensors that replace `.weight`, for the method "awq", "gptq" or "gptq_v2"."""
    scales = layer.scales.T.contiguous()
    if method == "awq":
        return {
            "qweight": _words(layer.codes.T, AWQ_ELEMENTS),
            "qzeros": _words(layer.zeros.T, AWQ_ELEMENTS),
            "scales": scales,
        }
    return {
        "qweight": _words(layer.codes).T.contiguous(),
        "qzeros": _words(layer.zeros.T - int(method == "gptq")),
        "scales": scales,
        "g_idx": layer.g_idx.int(),
    }


def quantization_config(method, group_size, *, desc_act=False, sym=False, keep_dense=()):
    common = {"bits": 4, "group_size": group_size, "modules_to_not_convert": list(keep_dense) or None}
    if method == "awq":
        return common | {"quant_method": "awq", "version": "gemm", "zero_point": True}
    return common | {"quant_method": "gptq", "checkpoint_format": method, "desc_act": desc_act, "sym": sym}


def quantize_checkpoint(
    source_folder,
    target_folder,
    method,
    group_size=32,
    *,
    desc_act=False,
    sym=False,
    keep_dense=(),
    zero_biases=False,
    twin_folder=None,
):
    """Quantise the decoder layers' matrices, but for those with a word of `keep_dense` in their name.

    `method` is "awq", "gptq" or "gptq_v2". `zero_biases` adds the idle biases of old GPTQ files. `twin_folder` gets
    a dense checkpoint with the very weights that the codes stand for. Returns the target folder.
    """
    source, quantised, twin = Path(source_folder), {}, {}
    tensors = {name: tensor for path in source.glob("*.safetensors") for name, tensor in load_file(path).items()}
    for name, tensor in tensors.items():
        if tensor.dim() != 2 or "layers." not in name or any(word in name for word in keep_dense):
            quantised[name] = twin[name] = tensor
            continue
        module, layer = name.removesuffix(".weight"), round_to_int4(tensor, group_size, desc_act=desc_act, sym=sym)
        quantised |= {f"{module}.{part}": packed for part, packed in pack_layer(layer, method).items()}
        if zero_biases and f"{module}.bias" not in tensors:
            quantised[f"{module}.bias"] = torch.zeros(len(tensor), dtype=torch.float16)
        if twin_folder:
            twin[name] = layer.dequantized()
    if twin_folder:
        _write(source, Path(twin_folder), twin, {})
    settings = quantization_config(method, group_size, desc_act=desc_act, sym=sym, keep_dense=keep_dense)
    return _write(source, Path(target_folder), quantised, {"quantization_config": settings})


def _picked(matrix, columns):
    """In float32, for which alone torch picks columns quickly."""
    return matrix.float().index_select(1, columns)


def _words(codes, elements=tuple(range(8))):
    """Pack along the last dimension."""
    eights = codes.reshape(len(codes), -1, 8)
    return sum(eights[..., element].int() << 4 * nibble for nibble, element in enumerate(elements)).contiguous()


def _write(source, target, tensors, config_changes):
    target.mkdir(parents=True, exist_ok=True)
    for path in source.iterdir():
        if path.is_file() and ".safetensors" not in path.name:
            shutil.copyfile(path, target / path.name)
    config = json.loads((source / "config.json").read_text()) | config_changes
    (target / "config.json").write_text(json.dumps(config, indent=2))
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    return target
