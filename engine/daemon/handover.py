"""Telling a server's reload, which will free the old engine's memory, from another app that keeps its engine."""

import os
import time
from collections.abc import Collection

from headrace.bridge.shared.open_files import holders_of
from headrace.bridge.shared.runtime_dir import EngineDir

MAX_HANDOVER_S = 3600  # after USR2 the old workers stay until somebody stops their master


class Handover:
    """It lasts while the old workers of the server that started this engine use an engine in its way.

    They count even while that engine is dead, since they will start it again to finish their answers.
    """

    def __init__(self, own_dir: EngineDir, server_group: int) -> None:
        self._own_dir = own_dir
        self._server_group = server_group
        self._old_dirs: set[EngineDir] = set()
        self._began = time.monotonic()

    def note_engines(self, pids: Collection[int]) -> None:
        for engine_dir in EngineDir.all(self._own_dir.path.parent):
            if (record := engine_dir.record()) and record.pid in pids:
                self._old_dirs.add(engine_dir)

    def is_under_way(self) -> bool:
        if time.monotonic() - self._began > MAX_HANDOVER_S:
            return False
        users = {pid for old_dir in self._old_dirs for pid in holders_of(old_dir.users_lock, self._is_of_server)}
        # A worker that leases this engine too serves several models, and is not about to leave.
        return bool(users and users - holders_of(self._own_dir.path, users.__contains__))

    def _is_of_server(self, pid: int) -> bool:
        return os.getpgid(pid) == self._server_group
