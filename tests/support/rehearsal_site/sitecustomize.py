"""Sets up each process of `gpu_check --rehearse`. Python imports this at start-up from PYTHONPATH."""

import dataclasses
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))

from support.cuda_stand_in import serve_process
from support.import_hooks import after_import


def speed_up_interpreter(back_end):
    from triton.runtime import interpreter

    # Two savings of time. Overflow checks are computed, and then dropped unless Triton is debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # And every call of a device function patches the whole language again.
    # A launch undoes only its own patches, when it ends.
    patch_and_call, launch, patched = interpreter.InterpretedFunction.__call__, interpreter.GridExecutor.__call__, set()

    def call(function, *args, **kwargs):
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(function.fn.__module__)
        return patch_and_call(function, *args, **kwargs)

    def launch_afresh(executor, *args, **kwargs):
        patched.clear()
        return launch(executor, *args, **kwargs)

    interpreter.InterpretedFunction.__call__, interpreter.GridExecutor.__call__ = call, launch_afresh


serve_process()
after_import("headrace.kernels.cuda", speed_up_interpreter)
