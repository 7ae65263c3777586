"""GGUF files for the tests: written by llama.cpp's own converter, and then changed with the `gguf` package."""

import json
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import torch

from headrace.engine.worker.weights.gguf_blocks import decode_blocks

CONVERTER = Path(sys.prefix, "tools", "llama.cpp")
# Wide enough for the types whose blocks have 256 weights.
WIDE = {"hidden_size": 256, "intermediate_size": 512}


def convert(*jobs):
    """Each job is a folder, the file to write, the converter's name for its type, and its options."""
    assert (CONVERTER / "convert_hf_to_gguf.py").exists(), "run `make gguf-converter`"
    script = Path(__file__).with_name("convert_to_gguf.py")
    command = [sys.executable, script, CONVERTER, json.dumps(jobs, default=str)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-600:]


def random_blocks(kind, shape, seed=0):
    """Bytes of a tensor of that type whose weights are of the size that keeps a layer's outputs near 1."""
    kind, generator = gguf.GGMLQuantizationType[kind], np.random.default_rng(seed)
    size, num_bytes = gguf.GGML_QUANT_SIZES[kind]
    count = int(np.prod(shape)) // size
    blocks = generator.integers(256, size=(count, num_bytes), dtype=np.uint8)
    if kind.name == "MXFP4":
        blocks[:, 0] = generator.integers(3, size=count) + 123 - shape[-1].bit_length() // 2
        return blocks.reshape(*shape[:-1], -1)
    start = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}.get(kind.name, 0)
    halves = np.repeat(generator.uniform(0.5, 1, (count, 1)), 1 + (kind.name in _FLOOR_SHARES), axis=1)
    halves[:, 1:] *= _FLOOR_SHARES.get(kind.name, 1)

    def write(factor):
        blocks[:, start : start + 2 * halves.shape[1]] = (halves * factor).astype("<f2").view(np.uint8)

    write(1)
    write(1 / (gguf.dequantize(blocks, kind).std() * shape[-1] ** 0.5))
    return blocks.reshape(*shape[:-1], -1)


# Of the types with two scales: the second's size at which the weights have a mean of about 0.
_FLOOR_SHARES = {"Q4_1": -7.5, "Q5_1": -15.5, "Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}


def random_layer(kind, outputs, inputs, seed=0):
    """An `IntegerWeight`, and the values that the `gguf` package gives its bytes."""
    blocks, kind_id = random_blocks(kind, (outputs, inputs), seed), gguf.GGMLQuantizationType[kind]
    by_block = torch.from_numpy(blocks).view(outputs, -1, gguf.GGML_QUANT_SIZES[kind_id][1])
    return decode_blocks(kind, by_block), torch.from_numpy(gguf.dequantize(blocks, kind_id))


def rewrite(source, target, *, types=None, twin=None, keys=None, tensors=None, **split):
    """Copy a file. `types` maps a tensor's name to a type or None, and such a matrix gets random blocks of that type.

    `twin` gets the same values in float32. `keys` and `tensors` replace those of their names, and None removes one.
    """
    reader, keys, tensors = gguf.GGUFReader(source), keys or {}, tensors or {}
    stored = {each.name: (np.array(each.data), each.tensor_type) for each in reader.tensors}
    stored |= {name: data is not None and (data, gguf.GGMLQuantizationType.F32) for name, data in tensors.items()}
    stored = {name: tensor for name, tensor in stored.items() if tensor}
    for seed, (name, (data, _)) in enumerate(stored.items()):
        is_matrix = data.ndim > 1 and data.dtype != np.uint8 and name.endswith(".weight")
        kind = is_matrix and types and types(name)
        if kind and data.shape[-1] % gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0] == 0:
            stored[name] = random_blocks(kind, data.shape, seed), gguf.GGMLQuantizationType[kind]
    _write(target, reader, keys, stored, split)
    if twin:
        _write(twin, reader, keys, {name: (gguf.dequantize(*tensor), None) for name, tensor in stored.items()}, {})
    return target


def _write(path, reader, keys, tensors, split):
    architecture = keys.get("general.architecture") or reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(path, architecture, **split)
    for key, field in reader.fields.items():
        if key not in keys and not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for key, value in keys.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
