"""The Ray actor that holds a rank's place in the cluster, and keeps its worker as a child process."""

import os
import socket
import subprocess
import threading
from collections import deque
from typing import IO

import msgspec

from headrace.bridge.children import module_command
from headrace.engine.replicas.launch import NUM_LINES_KEPT, WORKER_MODULE
from headrace.engine.replicas.ray.protocol import News
from headrace.engine.system import activity_of
from headrace.sources import build_id

CONNECT_TIMEOUT_S = 10
LAST_WORDS_TIMEOUT_S = 1


class Keeper:
    """The worker dies with it, and Ray ends it with its driver."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._output: deque[str] = deque(maxlen=NUM_LINES_KEPT)
        self._worker: subprocess.Popen[bytes]
        self._reader: threading.Thread

    def introduce(self) -> tuple[str, str]:
        """This host's build of headrace, and the GPU that Ray chose."""
        return build_id(), os.environ.get("CUDA_VISIBLE_DEVICES", "")

    def start(self, engine_host: str, port: int, token: bytes, visible_gpus: str) -> None:
        with socket.create_connection((engine_host, port), CONNECT_TIMEOUT_S) as connection:
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(token)
            self._worker = subprocess.Popen(
                module_command(WORKER_MODULE, connection.fileno()),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[connection.fileno()],
                env=os.environ | {"CUDA_VISIBLE_DEVICES": visible_gpus},
            )
        self._reader = threading.Thread(target=self._read_output, args=(self._worker.stdout,), daemon=True)
        self._reader.start()

    def news(self) -> bytes:
        pid, code = self._worker.pid, self._worker.poll()
        if code is not None:
            self._reader.join(LAST_WORDS_TIMEOUT_S)
        output = [self._output.popleft() for _ in range(len(self._output))]
        return msgspec.msgpack.encode(News(self._rank, pid, activity_of(pid), output, code is not None, code))

    def kill(self) -> None:
        self._worker.kill()

    def _read_output(self, pipe: IO[bytes]) -> None:
        for line in pipe:
            if text := line.decode(errors="replace").rstrip():
                self._output.append(text)
