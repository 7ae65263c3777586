"""The number type of a checkpoint, from its files: a config may leave it out or be out of date."""

from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from headrace.engine.checkpoints.spec import StoredDtype


def stored_dtype(folder: Path) -> StoredDtype:
    """The most precise type of any matrix. Norms and biases do not count, since they are kept in float32."""
    found = set()
    for path in folder.glob("model*.safetensors"):
        with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:  # the load names a bad shard
            tensors = map(file.get_slice, file.keys())
            found |= {tensor.get_dtype() for tensor in tensors if len(tensor.get_shape()) > 1}
    return "float32" if "F32" in found else "float16" if "F16" in found else "bfloat16"
