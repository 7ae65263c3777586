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


def leave_deleted_directory() -> None:
    """A deployment may remove the folder that the app started in, and torch cannot be imported from there."""
    try:
        os.getcwd()
    except FileNotFoundError:
        os.chdir("/")
