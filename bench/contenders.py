"""The servers that compare.py can run, each at its best flags."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import servers

GGUF_KINDS = ("Q4_K_M", "Q4_0", "q8_0")
OPENVINO_FLOAT32 = ("--set", "INFERENCE_PRECISION_HINT=f32", "--set", "KV_CACHE_PRECISION=f32")


class Contender(NamedTuple):
    program: str
    flags: tuple[str, ...] = ()
    kind: str | None = None  # of the GGUF file that it serves; None: f16 for llama.cpp, and the checkpoint for others

    def flags_for(self, workload: str) -> tuple[str, ...]:
        if self.program == "llama.cpp":
            return *llama_flags(workload), *self.flags
        if self.program == "openvino" and workload == "long":  # 5% faster there, in a short trial on AVX2
            return "--batch-tokens", "2048", *self.flags
        return self.flags

    def group_by_flags(self, workloads: Sequence[str]) -> dict[tuple[str, ...], list[str]]:
        groups: dict[tuple[str, ...], list[str]] = {}
        for workload in workloads:
            groups.setdefault(self.flags_for(workload), []).append(workload)
        return groups

    def start(self, model: str, flags: Sequence[str]) -> AbstractContextManager[servers.Server]:
        if self.program != "headrace":
            return servers.peer(self.program, model, flags, self.kind or "f16")
        if self.kind:
            return servers.headrace(servers.gguf_file(model, self.kind), (*flags, "--served-model-name", model))
        return servers.headrace(model, flags)


def sixteen_bit_flags(cpuinfo: Path = Path("/proc/cpuinfo")) -> tuple[str, ...]:
    """Only a processor that multiplies bfloat16 natively gains from computing in it."""
    is_native = cpuinfo.exists() and "avx512_bf16" in cpuinfo.read_text().split()
    return "--kv-cache-dtype", "float16", *(("--dtype", "bfloat16") if is_native else ())


CONTENDERS = {
    "headrace": Contender("headrace", servers.NO_SPECULATION),
    "llama.cpp": Contender("llama.cpp"),
    "vllm": Contender("vllm"),
    "openvino": Contender("openvino", OPENVINO_FLOAT32),
    "flask-lock": Contender("flask-lock"),
    "headrace-int8": Contender("headrace", (*servers.NO_SPECULATION, "--quantization", "int8")),
    "headrace-w8a8": Contender("headrace", (*servers.NO_SPECULATION, "--quantization", "w8a8")),
    "headrace-int4": Contender("headrace", (*servers.NO_SPECULATION, "--quantization", "int4")),
    "headrace-kv-bf16": Contender("headrace", (*servers.NO_SPECULATION, "--kv-cache-dtype", "bfloat16")),
    **{f"headrace-{kind}": Contender("headrace", servers.NO_SPECULATION, kind) for kind in GGUF_KINDS},
    **{f"llama.cpp-{kind}": Contender("llama.cpp", kind=kind) for kind in GGUF_KINDS},
    # These round their KV cache, and their activations to bfloat16, which is faster on processors that multiply it
    # natively. The first two round their activations only on such a processor.
    "headrace-16": Contender("headrace", (*servers.NO_SPECULATION, *sixteen_bit_flags())),
    "openvino-default": Contender("openvino"),
    "llama.cpp-bf16": Contender("llama.cpp", kind="bf16"),
    "vllm-bf16": Contender("vllm", ("--dtype", "bfloat16")),
}


def llama_flags(workload: str) -> tuple[str, ...]:
    """On top of peer.sh's, from short trials on AVX-512. Fewer slots were no faster, and on `long` much slower."""
    own = {"single": ("-fa", "off"), "long": ("-fa", "on", "-kvu", "-c", "8192")}  # it fits only in a unified cache
    # The default prompt cache of 8 GiB, beside the 1.7B model's 13 GB of KV, would not fit a machine of 24 GB.
    return *own.get(workload, ("-fa", "on")), "-ub", "128", "--cache-ram", "2048"
