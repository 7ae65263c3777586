"""The headers of a GGUF model's files: its metadata, and where its tensors lie."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType, GGUFReader, GGUFValueType
from numpy.typing import DTypeLike, NDArray

from headrace.bridge.errors import ModelError
from headrace.engine.checkpoints.gguf_paths import shard_names

MOST_ITEMS = 1 << 22  # in one array of the metadata, and tensors or keys in one file
DOWNLOAD_AGAIN = "Download it again."
_LFS_POINTER = b"version https://git-lfs"


class GgufTensor(NamedTuple):
    path: Path
    kind: str  # such as "F16" or "Q4_K"
    shape: tuple[int, ...]  # the outermost dimension first
    offset: int
    num_bytes: int


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: Mapping[str, Any]
    tensors: Mapping[str, GgufTensor]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    def get(self, key: str, default: Any = None) -> Any:
        """A key of the architecture's own, without its prefix."""
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise ModelError(f"{self.path} lacks the key {self.architecture}.{key}. Convert the model again.")
        return value

    def floats(self, name: str) -> list[float] | None:
        """A small float32 tensor, if it is there."""
        if (tensor := self.tensors.get(name)) is None:
            return None
        if tensor.kind != "F32" or tensor.num_bytes > 4 * MOST_ITEMS:
            raise ModelError(f"{name} in {tensor.path} is not a short vector of F32. {DOWNLOAD_AGAIN}")
        values: list[float] = np.fromfile(tensor.path, "<f4", tensor.num_bytes // 4, offset=tensor.offset).tolist()
        return values


def read_model_header(path: Path) -> Header:
    """With the tensors of all shards. Raises ModelError, also for a GGUF file that is no language model."""
    first, *others = (read_file_header(path.with_name(name), path) for name in shard_names(path.name))
    if (count := first.metadata.get("split.count", 1)) not in (0, 1 + len(others)):
        raise ModelError(f"{path} is one of {count} shards. Name them as in NAME-00001-of-0000N.gguf, in one folder.")
    if first.metadata.get("general.type") == "adapter":
        raise ModelError(f"{path} is a LoRA adapter, not a model. Give the model's own file.")
    if first.architecture == "clip" or first.metadata.get("general.type") == "mmproj":
        raise ModelError(
            f"{path} is a vision projector, not a language model. Give the file without mmproj in its name."
        )
    tensors = {name: tensor for shard in (first, *others) for name, tensor in shard.tensors.items()}
    return Header(first.path, first.metadata, tensors)


def read_file_header(path: Path, given: Path | None = None) -> Header:
    try:
        _check_start(path)
        reader = _Reader(path)
        metadata = {
            key: field.parts[-1] if field.types == [GGUFValueType.ARRAY] else field.contents()
            for key, field in reader.fields.items()
        }
    except FileNotFoundError as error:
        if given in (None, path):
            raise ModelError(f"There is no file {path}. Give a GGUF file, a model's folder or a hub name.") from error
        raise ModelError(f"The shard {path} is missing. Put all shards of the model in one folder.") from error
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except EOFError as error:
        raise ModelError(f"{path} is truncated: {error}. {DOWNLOAD_AGAIN}") from error
    except (ValueError, LookupError, ArithmeticError) as error:
        if GGMLQuantizationType.__name__ in str(error):
            raise ModelError(f"{path} has tensors of an unknown type ({error}). Upgrade the gguf package.") from error
        raise ModelError(f"{path} has a damaged header: {str(error)[:200]!r}. {DOWNLOAD_AGAIN}") from error
    tensors = {
        each.name: GgufTensor(
            path, each.tensor_type.name, tuple(each.shape.tolist()[::-1]), each.data_offset, each.n_bytes
        )
        for each in reader.tensors
    }
    return Header(path, metadata, tensors)


def _check_start(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(24)
    if start.startswith(_LFS_POINTER):
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`, or download it.")
    if not b"GGUF".startswith(start[:4]):
        raise ModelError(f"{path} is not a GGUF file. For a model in transformers' layout, give its folder.")
    if len(start) < 24:
        raise EOFError(f"it has only {len(start)} bytes")
    version, *counts = struct.unpack("<4xIQQ", start)
    if version not in (2, 3):
        raise ModelError(f"{path} is not of GGUF version 2 or 3 in little-endian order. Convert the model again.")
    if max(counts) > MOST_ITEMS:
        raise ValueError(f"it announces {max(counts)} keys or tensors")


class _Reader(GGUFReader):
    """The package's reader believes any size, and takes seconds and hundreds of megabytes over a vocabulary."""

    def __init__(self, path: Path) -> None:
        with np.errstate(over="raise"):  # it adds up offsets in 64 bits
            super().__init__(path)

    def _get(
        self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Literal["I", "S", "<"] | None = None
    ) -> NDArray[Any]:
        self._check_end(int(offset) + int(count) * np.dtype(dtype).itemsize)
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        """The one part of an array is a list of its items."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = struct.unpack("<IQ", self._get(orig_offs, np.uint8, 12).tobytes())
        if count > MOST_ITEMS:
            raise ValueError(f"it announces an array of {count} items")
        if kind == GGUFValueType.STRING:
            items, end = self._strings(orig_offs + 12, count)
        else:
            numbers = self._get(orig_offs + 12, self.gguf_scalar_to_np[GGUFValueType(kind)], count)
            items, end = numbers.tolist(), orig_offs + 12 + numbers.nbytes
        return end - orig_offs, [items], [0], [GGUFValueType.ARRAY]

    def _strings(self, end: int, count: int) -> tuple[list[str], int]:
        data, items = self.data.data, []
        for _ in range(count):
            start = end + 8
            end = start + int.from_bytes(data[end:start], "little")
            self._check_end(end)
            items.append(str(data[start:end], errors="replace"))
        return items, end

    def _check_end(self, end: int) -> None:
        if end > len(self.data):
            raise EOFError(f"it has {len(self.data)} bytes, but its header needs {end}")
