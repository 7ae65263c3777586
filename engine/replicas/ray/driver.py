"""The process through which the engine uses Ray for one replica. Ray frees all that it took when it ends."""

import logging
import os
import select
import socket
import sys
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import msgspec
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from headrace.bridge.errors import ModelError
from headrace.bridge.settings import EngineSettings
from headrace.bridge.wire import Unframer, frame
from headrace.engine.replicas.ray.keeper import Keeper
from headrace.engine.replicas.ray.protocol import Kill, News, Place, Placed, Refusal, Seat, Start
from headrace.engine.system import die_with_parent
from headrace.sources import build_id

NEWS_EVERY_S = 0.25

Order = TypeVar("Order", Place, Start)


@dataclass(frozen=True)
class Post:
    """A rank's place in the cluster."""

    keeper: Any
    seat: Seat
    visible_gpus: str  # all that the replica has on the host, so that NCCL can link them directly


def connect(address: str | None) -> None:
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # Ray raises several built-in types
        raise ModelError(
            f"Cannot join the Ray cluster at {address}: {_reason(error)}. "
            "This host must be one of its nodes: see `ray start --address`."
        ) from error


def reserve(settings: EngineSettings, on_gpus: bool) -> Any:
    """A placement group with a bundle for each rank, on as few hosts as possible."""
    resource, amount = ("GPU", 1) if on_gpus else ("CPU", settings.threads or 1)
    group = ray.util.placement_group([{resource: amount}] * settings.tensor_parallel, strategy="PACK")
    if not group.wait(settings.ray_timeout):
        free, total = (counts.get(resource, 0) for counts in (ray.available_resources(), ray.cluster_resources()))
        raise ModelError(
            f"After {settings.ray_timeout:g} s (ray_timeout), the Ray cluster has no room for "
            f"{settings.tensor_parallel} ranks with {amount} {resource} each: {free:g} of its {total:g} {resource}s "
            "are free. Add nodes, end other jobs, or lower tensor_parallel or replicas."
        )
    return group


def fill_posts(group: Any, on_gpus: bool) -> list[Post]:
    """By rank, with the ranks of a host next to each other."""
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    bundles = sorted(nodes, key=nodes.__getitem__)
    keepers = [_open_keeper(group, bundle, rank, on_gpus) for rank, bundle in enumerate(bundles)]
    try:
        versions, gpus = zip(*ray.get([keeper.introduce.remote() for keeper in keepers]), strict=True)
    except ray.exceptions.RayError as error:
        raise ModelError(
            f"Ray cannot start a rank: {_reason(error)}. Check that every node is up and has headrace installed."
        ) from error

    posts = []
    for bundle, keeper, version, gpu in zip(bundles, keepers, versions, gpus, strict=True):
        host = addresses[nodes[bundle]]
        if version != (own := build_id()):
            raise ModelError(f"The host {host} has headrace {version}. Install the engine's, {own}, there.")
        if on_gpus:
            visible = sorted(own for other, own in zip(bundles, gpus, strict=True) if nodes[other] == nodes[bundle])
            posts.append(Post(keeper, Seat(host, visible.index(gpu)), ",".join(visible)))
        else:
            posts.append(Post(keeper, Seat(host, None), ""))
    return posts


def _open_keeper(group: Any, bundle: int, rank: int, on_gpus: bool) -> Any:
    strategy = PlacementGroupSchedulingStrategy(group, bundle)
    actor_class: Any = ray.remote(Keeper)
    return actor_class.options(num_cpus=0, num_gpus=int(on_gpus), scheduling_strategy=strategy).remote(rank)


def start_workers(posts: list[Post], engine_host: str, start: Start) -> None:
    calls = [
        post.keeper.start.remote(engine_host, start.port, token, post.visible_gpus)
        for post, token in zip(posts, start.tokens, strict=True)
    ]
    for post, call in zip(posts, calls, strict=True):
        try:
            ray.get(call)
        except ray.exceptions.RayError as error:
            raise ModelError(
                f"The host {post.seat.host} cannot start a worker connected to {engine_host}:{start.port}: "
                f"{_reason(error)}. The nodes must reach each other on any port."
            ) from error


def relay(posts: list[Post], engine: socket.socket) -> NoReturn:
    """A lost host answers late or never, so nothing here waits for a keeper."""
    kills: Unframer[Kill] = Unframer(Kill)
    asked = {post.keeper.news.remote(): rank for rank, post in enumerate(posts)}
    while True:
        if select.select([engine], [], [], NEWS_EVERY_S)[0]:
            for kill in kills.receive(engine):
                posts[kill.rank].keeper.kill.remote()
        for answer in ray.wait(list(asked), num_returns=len(asked), timeout=0)[0] if asked else ():
            rank = asked.pop(answer)
            try:
                news = msgspec.msgpack.decode(ray.get(answer), type=News)
            except ray.exceptions.RayError as error:
                news = News(rank, output=[_reason(error)], has_ended=True)
            engine.sendall(frame(news))
            if not news.has_ended:
                asked[posts[rank].keeper.news.remote()] = rank


def serve(engine: socket.socket) -> NoReturn:
    place = _receive(engine, Place)
    connect(place.settings.ray_address)
    on_gpus = bool(ray.cluster_resources().get("GPU")) if place.on_gpus is None else place.on_gpus
    posts = fill_posts(reserve(place.settings, on_gpus), on_gpus)
    engine_host = ray.util.get_node_ip_address()
    engine.sendall(frame(Placed(engine_host, [post.seat for post in posts])))
    start_workers(posts, engine_host, _receive(engine, Start))
    relay(posts, engine)


def _receive(engine: socket.socket, kind: type[Order]) -> Order:
    """For an order after which the engine waits for an answer."""
    unframer: Unframer[Order] = Unframer(kind)
    while not (orders := unframer.receive(engine)):
        pass
    return orders[0]


def _reason(error: Exception) -> str:
    """Ray puts a remote traceback first, and the cause last."""
    return str(error).strip().rpartition("\n")[2][:300].rstrip(".")


def main() -> None:
    die_with_parent()
    os.chdir("/")  # Ray would put the working directory on the path of every keeper
    engine = socket.socket(fileno=int(sys.argv[1]))
    try:
        serve(engine)
    except ModelError as error:
        engine.sendall(frame(Refusal(error.message)))
    except ConnectionError:
        pass  # the engine has gone


if __name__ == "__main__":
    main()
