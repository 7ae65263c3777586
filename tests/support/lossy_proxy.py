"""A loopback proxy that hangs up in place of some replies, so the sender cannot know whether its command ran."""

import contextlib
import random
import socket
import threading


class LossyProxy:
    def __init__(self, port):
        self.loss_rate = 0.0
        self.num_lost = 0
        self._target = "127.0.0.1", port
        self._draw = random.Random(0)

    def __enter__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection(self._target) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._copy, args=[client, server, False], daemon=True).start()
            self._copy(server, client, True)

    def _copy(self, source, sink, is_reply):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if is_reply and self._draw.random() < self.loss_rate:
                    self.num_lost += 1
                    break
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
