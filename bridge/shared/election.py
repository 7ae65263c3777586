"""A short-lived process that starts the shared engine, unless there is one.

A caller does not do this itself: a fork at the wrong moment would keep the engine's lock and sockets for good,
and the engine would be the caller's child, which gunicorn would take for a web worker.
"""

import os
import sys
from pathlib import Path

import msgspec

from headrace.bridge.children import module_command
from headrace.bridge.settings import EngineSettings
from headrace.bridge.shared.engine_files import EngineFiles
from headrace.bridge.shared.runtime_dir import EngineDir


def start_engine(engine_dir: EngineDir, settings: str, server_group: str = "0") -> None:
    """The engine inherits the lock and the sockets, so callers can connect before it has even imported.

    After an upgrade on disk the caller is of an earlier release, so a new argument needs a default.
    """
    if files := EngineFiles.take(engine_dir):
        arguments = (engine_dir.path, settings, server_group, *files.bequeath())
        command = module_command("headrace.engine.daemon.process", *arguments)
        pid = os.posix_spawn(command[0], command, os.environ)
        files.write_record(pid, msgspec.json.decode(settings, type=EngineSettings).model)


if __name__ == "__main__":
    start_engine(EngineDir(Path(sys.argv[1])), *sys.argv[2:])
