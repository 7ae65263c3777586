"""The faults of chaos.py, and the two deployments that they are done to."""

import asyncio
import os
import random
import shutil
import signal
import tempfile
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import redis
import servers
from redis_setup import consumers, redis_server
from streaming import FAILURES, engine_status

DROP_EVERY_S, DROPS = 0.05, 40


@dataclass
class Site:
    """A server whose model's folder holds a copy of one of `models`."""

    server: servers.Server
    folder: Path
    models: list[str]
    runtime_dir: Path
    redis_url: str
    draw: random.Random
    on_disk: int = 0

    async def engine(self) -> dict[str, Any]:
        while True:
            with suppress(*FAILURES, IndexError):
                if (status := await engine_status(self.server.port))["state"] == "ready":
                    return status
            await asyncio.sleep(0.05)

    async def signal(self, victim: str, number: signal.Signals) -> None:
        status = await self.engine()
        os.kill(status["pid"] if victim == "engine" else status["workers"][0]["pid"], number)

    def swap_model(self) -> None:
        self.on_disk = (self.on_disk + 1) % len(self.models)
        for path in Path(self.models[self.on_disk]).iterdir():
            os.replace(shutil.copyfile(path, self.folder / "next"), self.folder / path.name)


@contextmanager
def open_site(bridge: str, models: list[str], seed: int) -> Iterator[Site]:
    """A single model is served where it is, and so cannot be swapped."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="headrace-")))
        model = models[0] if len(models) == 1 else str(shutil.copytree(models[0], scratch / "model"))
        flags, url = ["--runtime-dir", str(scratch / "run")], ""
        if bridge == "redis":
            _, url = stack.enter_context(redis_server("everysec"))
            stack.enter_context(consumers(1, model, url, flags))
            flags += ["--bridge", url]
        server = stack.enter_context(servers.headrace(model, flags))
        yield Site(server, Path(model), models, scratch / "run", url, random.Random(seed))


class Fault(NamedTuple):
    bridge: str
    inject: Callable[[Site], Awaitable[None]]
    swaps_model: bool = False


def _signal(victim: str, number: signal.Signals) -> Callable[[Site], Awaitable[None]]:
    return lambda site: site.signal(victim, number)


def _swap_and_kill(victim: str) -> Callable[[Site], Awaitable[None]]:
    async def inject(site: Site) -> None:
        await site.engine()
        site.swap_model()
        await site.signal(victim, signal.SIGKILL)

    return inject


async def _reload_with_another_model(site: Site) -> None:
    site.swap_model()
    site.server.process.send_signal(signal.SIGHUP)


async def _remove_runtime_files(site: Site) -> None:
    """One file, several, an engine's folder or everything."""
    paths = [site.runtime_dir, *sorted(site.runtime_dir.rglob("*"))]
    for path in site.draw.sample(paths, min(len(paths), site.draw.choice([1, 2, 4, 8]))):
        shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            path.unlink()


async def _drop_redis_connections(site: Site) -> None:
    with redis.Redis.from_url(site.redis_url) as client:
        for _ in range(DROPS):
            client.client_kill_filter(_type="normal")
            await asyncio.sleep(DROP_EVERY_S)


FAULTS: Mapping[str, Fault] = {
    "kill worker": Fault("shared", _signal("worker", signal.SIGKILL)),
    "freeze worker": Fault("shared", _signal("worker", signal.SIGSTOP)),
    "kill engine": Fault("shared", _signal("engine", signal.SIGKILL)),
    "freeze engine": Fault("shared", _signal("engine", signal.SIGSTOP)),
    "swap weights, kill worker": Fault("shared", _swap_and_kill("worker"), swaps_model=True),
    "swap weights, kill engine": Fault("shared", _swap_and_kill("engine"), swaps_model=True),
    "HUP with another model": Fault("shared", _reload_with_another_model, swaps_model=True),
    "remove runtime files": Fault("shared", _remove_runtime_files),
    "drop Redis connections": Fault("redis", _drop_redis_connections),
    "kill a consumer's worker": Fault("redis", _signal("worker", signal.SIGKILL)),
    "swap weights, kill a consumer's worker": Fault("redis", _swap_and_kill("worker"), swaps_model=True),
}
