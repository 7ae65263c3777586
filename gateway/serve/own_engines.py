"""The shared engines of `headrace serve`, as its master sees them."""

import contextlib

from gunicorn.errors import HaltServer

from headrace.bridge.connect import open_transport
from headrace.bridge.errors import HeadraceError, InvalidSettings
from headrace.bridge.settings import Settings
from headrace.bridge.shared.control import stop_if_unused
from headrace.bridge.shared.runtime_dir import EngineDir
from headrace.bridge.transport import StartWatch
from headrace.gateway.calls.model_settings import served_name


class OwnEngines:
    """The master uses them only while they first load, so that one can give way to its successor after a reload."""

    def __init__(self, model_settings: list[Settings]) -> None:
        self.names = [served_name(each) for each in model_settings]
        self._model_settings = model_settings
        self._dirs = {EngineDir.of(each): each for each in model_settings}
        self._leases = [engine_dir.lease() for engine_dir in self._dirs]  # while workers come and go
        self._transports = {served_name(each): open_transport(each) for each in model_settings if each.autostart}
        self._watches = {name: StartWatch(transport) for name, transport in self._transports.items()}

    def have_just_loaded(self) -> bool:
        """True once. Raises `HaltServer` with the cause if a model does not load."""
        engines = []
        for name, watch in self._watches.items():
            try:
                engines.append(watch.serving())
            except HeadraceError as error:
                raise HaltServer(f"{name}: {error.message}" if len(self.names) > 1 else error.message, 1) from None
        if not (engines and all(engines)):
            return False
        self._stop_watching()
        return True

    def note_new_worker(self) -> None:
        """An upgrade in place or new weights give it other engines."""
        with contextlib.suppress(OSError, InvalidSettings):  # they would still leave after `linger`
            self._dirs.update({EngineDir.of(each): each for each in self._model_settings})

    def stop(self) -> None:
        """Except those that another app leases."""
        self._stop_watching()
        for lease in self._leases:
            lease.close()
        for engine_dir, settings in self._dirs.items():
            stop_if_unused(engine_dir, settings)

    def _stop_watching(self) -> None:
        self._watches = {}
        for transport in self._transports.values():
            transport.close()
