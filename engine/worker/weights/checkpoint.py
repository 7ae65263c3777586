"""Read safetensors one tensor at a time.

The files are read, not mapped: mapped pages would stay resident beside the back end's packed copy.
"""

import math
import mmap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

import msgspec
import torch
from torch import Tensor

from headrace.bridge.errors import ModelError
from headrace.engine.checkpoints.folder import WEIGHT_INDEX, WEIGHTS
from headrace.engine.checkpoints.identity import MAX_HEADER_BYTES, stamps_of
from headrace.engine.checkpoints.spec import DecoderSpec, Report
from headrace.kernels.integer_weights import IntegerWeight
from headrace.kernels.layer_weights import Weight

FLOATS = MappingProxyType({"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32})
BYTE_CODES = MappingProxyType({"F8_E4M3": torch.float8_e4m3fn, "I8": torch.int8})
_INT32 = MappingProxyType({"I32": torch.int32})
_BYTES = MappingProxyType({"U8": torch.uint8})
_CHECK_CONFIG = "Check that config.json and the weights come from the same model."
_DOWNLOAD_AGAIN = "Download the model again."


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


@dataclass(frozen=True)
class Stored:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    num_bytes: int


class Checkpoint:
    """The tensors of a model folder. Every shard is checked at once, so that a bad one fails before a long load."""

    keeps_transposed = True  # the linear layers of a family that is published with the inputs first

    def __init__(self, folder: Path, report: Report) -> None:
        self.folder = folder
        self._report = report
        self.first_stamps = stamps_of(folder)  # from before anything is read
        self._tensors = self._list_tensors()
        self._total_bytes = sum(stored.num_bytes for stored in self._tensors.values())
        self._bytes_read = 0
        self._percent_reported = -1

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self._stored(name).shape

    def has_byte_codes(self, name: str) -> bool:
        return name in self._tensors and self._tensors[name].dtype in BYTE_CODES

    def expect_share(self, share: float) -> None:
        """For the progress reports of a rank, which reads about that much."""
        self._total_bytes = max(1, round(self._total_bytes * share))

    def read(self, name: str, *shape: int, rows: range | None = None, columns: range | None = None) -> Tensor:
        """The tensor in its stored type, in memory of its own. Of a part, only that part's bytes are read.

        All dimensions after the first come as one.
        """
        return self.read_as(FLOATS, name, *shape, rows=rows, columns=columns)

    def read_matrix(
        self, name: str, *shape: int, rows: range | None = None, columns: range | None = None
    ) -> Weight | IntegerWeight:
        """Like `read`, for a layer that stays quantised if the file itself says how it is."""
        return Weight(self.read(name, *shape, rows=rows, columns=columns))

    def read_int32(self, name: str, *shape: int, rows: range | None = None, columns: range | None = None) -> Tensor:
        """Like `read`, for the packed codes and the indices of a quantised layer."""
        return self.read_as(_INT32, name, *shape, rows=rows, columns=columns)

    def read_bytes(self, name: str, *shape: int, rows: range | None = None) -> Tensor:
        """Like `read`, for MXFP4's codes and exponents."""
        return self.read_as(_BYTES, name, *shape, rows=rows)

    def read_as(
        self,
        dtypes: Mapping[str, torch.dtype],
        name: str,
        *shape: int,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Tensor:
        stored = self._find(name, shape, dtypes)
        dtype, width = dtypes[stored.dtype], math.prod(shape[1:])
        rows = range(math.prod(shape[:1])) if rows is None else rows
        tensor = self._read_rows(stored, dtype, width, rows, range(width) if columns is None else columns)
        return tensor.view(-1) if len(shape) == 1 else tensor

    def check_all_read(self, spec: DecoderSpec) -> None:
        """A config says all that its model does, so other tensors, such as a vision model's, do no harm."""

    def _list_tensors(self) -> dict[str, Stored]:
        return {name: stored for path in _find_shards(self.folder) for name, stored in read_header(path)[0].items()}

    def _read_rows(self, stored: Stored, dtype: torch.dtype, width: int, rows: range, columns: range) -> Tensor:
        tensor = transient_tensor((len(rows), len(columns)), dtype)
        pieces = tensor.view(torch.uint8).numpy().reshape(1 if len(columns) == width else len(rows), -1)
        with stored.path.open("rb", buffering=0) as file:
            for row, piece in zip(rows, pieces, strict=False):
                file.seek(stored.offset + (row * width + columns.start) * dtype.itemsize)
                unread = piece.data
                while unread:  # one read gives at most 2 GiB
                    if not (num_read := file.readinto(unread)):
                        raise ModelError(f"{stored.path} was truncated while it was being read. {_DOWNLOAD_AGAIN}")
                    unread = unread[num_read:]
        self._advance(tensor.nbytes)
        return tensor

    def _stored(self, name: str) -> Stored:
        if (stored := self._tensors.get(name)) is None:
            raise ModelError(f"The weights in {self.folder} lack the tensor {name}. {_CHECK_CONFIG}")
        return stored

    def _find(self, name: str, shape: tuple[int, ...], dtypes: Mapping[str, torch.dtype]) -> Stored:
        stored = self._stored(name)
        if stored.dtype not in dtypes:
            raise ModelError(
                f"{name} in {stored.path} has the type {stored.dtype}, not {' or '.join(dtypes)}. "
                "Use the model's bfloat16, float16 or float32 release, or a 4-bit AWQ or GPTQ one."
            )
        if stored.shape != shape:
            raise ModelError(
                f"{name} in {stored.path} has the shape {list(stored.shape)}, not {list(shape)}. {_CHECK_CONFIG}"
            )
        if stored.num_bytes != math.prod(shape) * dtypes[stored.dtype].itemsize:
            raise ModelError(f"{stored.path} is damaged: the size of {name} does not fit its shape. {_DOWNLOAD_AGAIN}")
        return stored

    def _advance(self, num_bytes: int) -> None:
        self._bytes_read += num_bytes
        percent = min(100, 100 * self._bytes_read // self._total_bytes)
        if percent // 5 != self._percent_reported // 5:
            self._percent_reported = percent
            self._report(f"loading weights: {percent}%")


def transient_tensor(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Its pages go back to the system when it is dropped. malloc would keep a hole for each layer."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def _find_shards(folder: Path) -> list[Path]:
    if (single := folder / WEIGHTS).exists():
        return [single]
    if (index := folder / WEIGHT_INDEX).exists():
        try:
            weight_map = msgspec.json.decode(index.read_bytes(), type=_Index).weight_map
        except (OSError, msgspec.DecodeError) as error:
            raise ModelError(f"Cannot read {index}: {error}. {_DOWNLOAD_AGAIN}") from error
        return [folder / name for name in sorted(set(weight_map.values()))]
    if any(folder.glob("model-*.safetensors")):
        raise ModelError(f"{folder} has shards but lacks {WEIGHT_INDEX}. {_DOWNLOAD_AGAIN}")
    if pickles := sorted(path.name for pattern in ("*.bin", "*.pt", "*.pth") for path in folder.glob(pattern)):
        raise ModelError(
            f"{folder} has only pickled weights ({pickles[0]}), which can run code and are never loaded. "
            "Convert them to safetensors, for example with transformers' save_pretrained."
        )
    raise ModelError(f"{folder} has no weights: it needs {WEIGHTS}, or {WEIGHT_INDEX} and its shards.")


def read_header(path: Path) -> tuple[dict[str, Stored], dict[str, object]]:
    """The tensors and the metadata. A file is the header's length in 8 bytes, the header in JSON, then the data."""
    try:
        file_bytes = path.stat().st_size
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            if header_bytes > min(file_bytes - 8, MAX_HEADER_BYTES):
                raise ModelError(f"{path} is truncated, or not safetensors (a Git LFS pointer?). {_DOWNLOAD_AGAIN}")
            header = msgspec.json.decode(file.read(header_bytes), type=dict[str, object])
        metadata = header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _HeaderEntry])
    except FileNotFoundError as error:
        raise ModelError(f"The shard {path} is missing. {_DOWNLOAD_AGAIN}") from error
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ModelError(f"{path} has a damaged header: {error}. {_DOWNLOAD_AGAIN}") from error

    tensors = {}
    for name, entry in entries.items():
        start, end = (8 + header_bytes + offset for offset in entry.data_offsets)
        if end > file_bytes:
            raise ModelError(f"{path} is truncated: it ends at byte {file_bytes}, {name} at {end}. {_DOWNLOAD_AGAIN}")
        tensors[name] = Stored(path, entry.dtype, entry.shape, start, end - start)
    return tensors, metadata if isinstance(metadata, dict) else {}
