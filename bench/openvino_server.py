#!/usr/bin/env python3
"""OpenVINO GenAI's continuous batching, behind only what load.py and compare.py ask for.

needs: openvino-genai, tokenizers
One thread does everything between two steps, so that the server takes as little as it can from OpenVINO's cores.
"""

import argparse
import http.client
import itertools
import json
import selectors
import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


@dataclass
class Stream:
    connection: socket.socket
    handle: Any
    decoder: Any = field(default_factory=lambda: DecodeStream(skip_special_tokens=False))
    num_tokens: int = 0


class Server:
    def __init__(self, pipeline: Any, tokenizer: Any, port: int) -> None:
        self._pipeline, self._tokenizer, self._ids = pipeline, tokenizer, itertools.count()
        self._streams: list[Stream] = []
        self._listener = socket.create_server(("127.0.0.1", port))
        self._sockets = selectors.DefaultSelector()
        self._sockets.register(self._listener, selectors.EVENT_READ, self._accept)

    def serve(self) -> None:
        while True:
            while ready := self._sockets.select(0 if self._streams else None):
                for key, _ in ready:
                    key.data(key.fileobj)
            if self._streams:
                self._pipeline.step()
                self._streams = [stream for stream in self._streams if self._goes_on(stream)]

    def _accept(self, listener: socket.socket) -> None:
        connection, _ = listener.accept()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sockets.register(connection, selectors.EVENT_READ, self._answer)

    def _answer(self, connection: socket.socket) -> None:
        self._sockets.unregister(connection)
        try:
            with connection.makefile("rb") as incoming:
                route = incoming.readline().split()[:2]
                body = incoming.read(int(http.client.parse_headers(incoming).get("Content-Length", 0)))
            if route == [b"POST", b"/v1/completions"]:
                stream = Stream(connection, self._add_request(json.loads(body)))
                self._streams.append(stream)
                connection.sendall(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
                return
            connection.sendall(b"HTTP/1.0 %b\r\n\r\n" % (b"200 OK" if route[1:] == [b"/health"] else b"404 Not Found"))
        except OSError:
            pass  # the client has gone
        connection.close()

    def _add_request(self, body: dict[str, Any]) -> Any:
        config = self._pipeline.get_config()
        config.max_new_tokens, config.ignore_eos, config.do_sample = body["max_tokens"], body["ignore_eos"], False
        token_ids = np.array([self._tokenizer.encode(body["prompt"]).ids], np.int64)
        return self._pipeline.add_request(next(self._ids), openvino.Tensor(token_ids), config)

    def _goes_on(self, stream: Stream) -> bool:
        """Send what the last step made for it."""
        chunks: list[dict[str, Any]] = []
        is_running = stream.handle.get_status() == genai.GenerationStatus.RUNNING
        while stream.handle.can_read():
            for token in (token for output in stream.handle.read().values() for token in output.generated_ids):
                stream.num_tokens += 1
                chunks.append({"choices": [{"text": stream.decoder.step(self._tokenizer, token) or ""}]})
        if not is_running:
            chunks.append({"choices": [], "usage": {"completion_tokens": stream.num_tokens}})
        try:
            if chunks:
                stream.connection.sendall("".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode())
        except OSError:
            stream.handle.cancel()
            is_running = False
        if not is_running:
            stream.connection.close()
        return bool(is_running)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of the model, as peer.sh converts it")
    parser.add_argument("port", type=int)
    parser.add_argument("--batch-tokens", type=int, default=256, help="the most in a step")
    parser.add_argument("--cache-gb", type=int, default=4)
    parser.add_argument("--set", action="append", default=[], metavar="PROPERTY=VALUE", help="of the CPU plugin")
    args = parser.parse_args()
    scheduler = genai.SchedulerConfig()
    scheduler.max_num_batched_tokens, scheduler.cache_size = args.batch_tokens, args.cache_gb
    scheduler.enable_prefix_caching = True
    properties = dict(setting.split("=", 1) for setting in args.set)
    pipeline = genai.ContinuousBatchingPipeline(args.folder, scheduler, "CPU", properties)
    Server(pipeline, Tokenizer.from_file(str(args.folder / "tokenizer.json")), args.port).serve()


if __name__ == "__main__":
    main()
