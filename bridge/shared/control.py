"""Looking at shared engines and stopping them, from any process of the same user."""

import contextlib
import socket
import time

import msgspec
import psutil

from headrace.bridge.messages import EngineStatus
from headrace.bridge.settings import Settings
from headrace.bridge.shared.launcher import CONNECT_TIMEOUT_S
from headrace.bridge.shared.locks import is_held
from headrace.bridge.shared.protocol import StatusQuery
from headrace.bridge.shared.runtime_dir import EngineRecord, Home
from headrace.bridge.wire import Unframer, frame

POLL_S = 0.05
KILL_TIMEOUT_S = 10


def query_status(home: Home, connection: socket.socket | None) -> list[EngineStatus]:
    """Ask over `connection` and close it. An engine that lives but does not answer is described from outside."""
    if connection:
        unframer: Unframer[list[EngineStatus]] = Unframer(list[EngineStatus])
        with connection:
            try:
                connection.sendall(frame(StatusQuery()))
                while not (answers := unframer.receive(connection)):
                    pass
                return answers[0]
            except ConnectionError:
                return []
            except TimeoutError:
                pass
    record = home.record()
    if not record or not record.process():
        return []
    if (silence_s := home.silence_s()) < 0:
        return [EngineStatus(model=record.model, pid=record.pid, state="starting", detail="starting the engine")]
    detail = f"the engine does not answer, and was last heard {silence_s:.0f} s ago"
    return [EngineStatus(model=record.model, pid=record.pid, state="failed", detail=detail)]


def list_engines(settings: Settings) -> list[EngineStatus]:
    return [status for home in Home.all(settings) for status in query_status(home, home.connect(CONNECT_TIMEOUT_S))]


def stop_engines(settings: Settings, model: str | None = None) -> list[int]:
    """Drain and stop every engine, or those of one model, and return their pids once they are gone."""
    wanted = model and msgspec.structs.replace(settings, model=model).for_engine().model
    records = {home: record for home in Home.all(settings) if (record := home.record())}
    return _stop({home: record for home, record in records.items() if wanted in (None, record.model)}, settings)


def stop_if_unused(home: Home, settings: Settings) -> None:
    if settings.autostart and (record := home.record()) and not is_held(home.path):
        _stop({home: record}, settings)


def _stop(records: dict[Home, EngineRecord], settings: Settings) -> list[int]:
    live = {}
    for home, record in records.items():
        home.mark_stopped()
        if process := record.process():
            live[home] = record
            with contextlib.suppress(psutil.Error):
                process.terminate()
                process.resume()
    for home, record in live.items():
        # A turning engine ends by its own drain_timeout, which may not be ours.
        began = time.monotonic()
        while process := record.process():
            silence_s = min(home.silence_s(), time.monotonic() - began)
            if silence_s > settings.engine_timeout + KILL_TIMEOUT_S:
                break
            if silence_s > settings.engine_timeout:
                home.mark_stopped()
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(POLL_S)
    return [record.pid for record in live.values()]
