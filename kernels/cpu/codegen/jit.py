"""Numba's decorators with types, and the compiled entry points with their cache on disk."""

import fcntl
import hashlib
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any, TypeAlias, TypeVar, cast

import llvmlite
import numba
from numba.core.compiler import Compiler
from numba.core.types.function_type import CompileResultWAP
from numba.extending import intrinsic, overload, register_jitable

from headrace.kernels.cpu import target
from headrace.sources import source_digest

logger = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])
# Numba and llvmlite ship no types; these names say which of their objects is meant.
Type: TypeAlias = Any
Value: TypeAlias = Any
Builder: TypeAlias = Any
Context: TypeAlias = Any
Definition: TypeAlias = tuple[Any, Callable[[Context, Builder, Any, list[Value]], Value]]

# Native code allocates nothing and raises nothing.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}


class _LinkOnly(Compiler):  # type: ignore[misc]
    """For a function that only native code calls.

    Numba would optimise it and make its machine code, and then do so again inside each function on the way to the
    entry, which triples the time to compile. This reaches into Numba, so releases that were not tried go without.
    """

    def __init__(self, typing_context: Any, target_context: Any, library: Any, *args: Any) -> None:
        if numba.version_info.short not in _LINK_ONLY_RELEASES:
            super().__init__(typing_context, target_context, library, *args)
            return
        library = target_context.codegen().create_library("link only")
        library._optimize_final_module = lambda: None
        library._finalize_final_module = lambda: setattr(library, "_finalized", True)
        super().__init__(typing_context, target_context, library, *args)
        self.state.targetctx.get_executable = lambda *_: [].copy  # never called, but it must be a built-in of its own


_LINK_ONLY_RELEASES = ((0, 68),)
_INNER_OPTIONS = _OPTIONS | {"no_cfunc_wrapper": True, "no_cpython_wrapper": True, "pipeline_class": _LinkOnly}


def native(function: Function) -> Function:
    """Make `function` callable from native code, and from there alone."""
    return cast(Function, register_jitable(**_INNER_OPTIONS)(function))


def inline(function: Function) -> Function:
    """Like `native`, for a helper that must melt into its caller's loop."""
    return cast(Function, register_jitable(forceinline=True, **_INNER_OPTIONS)(function))


def by_kind(choose: Callable[[Any], Callable[..., Any]]) -> Callable[..., Any]:
    """Like `inline`, for the function that `choose` gives for the kind of pointer that is the first argument."""

    def chosen(*args: Any) -> Any:
        raise NotImplementedError("only native code calls this")

    overload(chosen, jit_options=_INNER_OPTIONS | {"forceinline": True}, strict=False)(
        lambda *args: choose(args[0].kind)
    )
    return chosen


def primitive(define: Callable[..., Definition]) -> Callable[..., Any]:
    """An operation written in LLVM IR: `define` maps argument types to a signature and its emitter."""
    return cast(Callable[..., Any], intrinsic(define))


@inline
def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def compile_entry(entry: Callable[[int, int], None]) -> Callable[[int, int], None]:
    """Compile `entry` and all that it calls, or load them from the cache. The result runs without the GIL."""
    return cast(Callable[[int, int], None], _load_or_compile(entry).entry_point)


def compile_callee(entry: Callable[..., int]) -> Any:
    """Like `compile_entry`, for `call_address`: the result's `address` is that of a C function of int64s.

    The cache and the linker tell entries apart by their names.
    """
    return CompileResultWAP(_load_or_compile(entry))


def _load_or_compile(entry: Callable[..., Any]) -> Any:
    try:
        folder = _cache_folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / "lock").write_bytes(b"")  # its date is the folder's last use
        with (folder / f"{entry.__code__.co_name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # of processes that start together, one compiles
            return _compile_cached(entry, folder)
    except (OSError, RuntimeError) as error:
        logger.warning("Compiling the CPU kernels without a cache (%s); set XDG_CACHE_HOME to keep them.", error)
        return _compile(_dispatcher(entry))


def _cache_folder() -> Path:
    """The name covers everything that shapes the code."""
    versions = (sys.version, numba.__version__, llvmlite.__version__)
    digest = hashlib.sha256(repr((versions, target.CPU_NAME, target.CPU_FEATURES, target.LANES)).encode())
    digest.update(source_digest("kernels").encode())
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return root / "headrace" / f"cpu-{digest.hexdigest()[:24]}"


def _compile_cached(entry: Callable[..., Any], folder: Path) -> Any:
    # Numba files its cache by the entry's source path. With a stand-in for that, every installation shares it.
    source = folder / "entry.py"
    with suppress(FileExistsError):
        source.touch(exist_ok=False)
    code = entry.__code__.replace(co_filename=str(source))
    dispatcher = _dispatcher(FunctionType(code, entry.__globals__))
    usual_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        dispatcher.enable_caching()
    finally:
        numba.config.CACHE_DIR = usual_folder
    if any(folder.rglob(f"entry.{code.co_name}-*.nbi")):
        with suppress(Exception):  # a damaged file can raise anything
            return _compile(dispatcher)
        for damaged in folder.rglob(f"entry.{code.co_name}-*.nb[ic]"):
            damaged.unlink()
    logger.info("Compiling the CPU kernels (%s), once, into %s", code.co_name, folder)
    return _compile(dispatcher)


def _dispatcher(entry: Callable[..., Any]) -> Any:
    return numba.njit(nogil=True, **_OPTIONS)(entry)


def _compile(dispatcher: Any) -> Any:
    arguments = (numba.int64,) * dispatcher.py_func.__code__.co_argcount
    dispatcher.compile(arguments)
    return dispatcher.overloads[arguments]
