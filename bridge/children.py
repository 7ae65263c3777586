"""How to start one of headrace's own processes."""

import os
import sys

EXIT_TIMEOUT_S = 5  # for a killed child to be reaped and its output to end


def python() -> str:
    """Under uWSGI and mod_wsgi, `sys.executable` is the server."""
    if os.path.basename(sys.executable).startswith("python"):
        return sys.executable
    return os.path.join(sys.prefix, "bin", "python3")


def module_command(module: str, *arguments: object) -> list[str]:
    """-P keeps the working directory off the path, where a folder could shadow a package."""
    return [python(), "-P", "-m", module, *map(str, arguments)]


def detached(command: list[str], kept_descriptor: int = 0) -> list[str]:
    """For `subprocess` with `close_fds=False`, wherever the parent may be the user's app.

    Asked to close descriptors or start a session itself, `subprocess` waits without limit for a pipe to close, and
    a child that another thread forks at that instant keeps it open. Otherwise it uses `posix_spawn`, and no pipe.
    """
    script = os.path.join(os.path.dirname(__file__), "detach.py")
    return [python(), "-P", "-S", script, str(kept_descriptor), *command]


def leave_deleted_directory() -> None:
    """A deployment may remove the folder that the app started in, and torch cannot be imported from there."""
    try:
        os.getcwd()
    except FileNotFoundError:
        os.chdir("/")
