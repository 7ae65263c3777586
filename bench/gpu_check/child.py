"""The process that runs one part."""

import faulthandler
import importlib
import json
import os
import sys
import traceback
from pathlib import Path

from gpu_check.context import CheckFailed, Context
from gpu_check.plan import Part


def main(order: str) -> int:
    faulthandler.enable()
    fields = json.loads(order)
    part = Part(**fields["part"])
    context = Context(Path(fields["folder"]), fields["is_rehearsal"], Path(fields["findings_path"]))
    try:
        getattr(importlib.import_module(part.module), part.function)(context, *part.arguments)
    except Exception as error:
        traceback.print_exc()
        context.record(error=str(error) if isinstance(error, CheckFailed) else f"{type(error).__name__}: {error}")
        return 1
    return 0


if __name__ == "__main__":
    status = main(sys.argv[1])
    sys.stdout.flush()
    os._exit(status)  # a broken device, or a library's thread, can hang the interpreter's clean-up
