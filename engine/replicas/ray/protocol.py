"""What the engine, its Ray driver and the ranks' keepers say to each other. Steps never pass this way."""

import msgspec

from headrace.bridge.settings import EngineSettings

TOKEN_BYTES = 32


class Place(msgspec.Struct, frozen=True, tag=True):
    settings: EngineSettings
    on_gpus: bool | None  # None: if the cluster has any


class Seat(msgspec.Struct, frozen=True):
    host: str
    gpu_index: int | None  # among the GPUs that the replica has on that host


class Placed(msgspec.Struct, frozen=True, tag=True):
    engine_host: str  # the address at which the cluster reaches the engine
    seats: list[Seat]  # by rank


class Start(msgspec.Struct, frozen=True, tag=True):
    port: int
    tokens: list[bytes]  # by rank: the first bytes on its connection to the engine


class Kill(msgspec.Struct, frozen=True, tag=True):
    rank: int


class News(msgspec.Struct, frozen=True, tag=True):
    """Of one rank, a few times a second."""

    rank: int
    pid: int = 0
    activity: float = 0.0
    output: list[str] = []
    has_ended: bool = False
    exit_code: int | None = None  # None too for a rank whose keeper or host was lost


class Refusal(msgspec.Struct, frozen=True, tag=True):
    message: str


Order = Place | Start | Kill
Notice = Placed | News | Refusal
