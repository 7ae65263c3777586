"""How to start one of headrace's own processes."""

import os
import sys


def python() -> str:
    """Under uWSGI and mod_wsgi, `sys.executable` is the server."""
    if os.path.basename(sys.executable).startswith("python"):
        return sys.executable
    return os.path.join(sys.prefix, "bin", "python3")


def module_command(module: str, *arguments: object) -> list[str]:
    """-P keeps the working directory off the path, where a folder could shadow a package."""
    return [python(), "-P", "-m", module, *map(str, arguments)]
