"""Writes tests/releases/stored/ with the code of `release.COMMIT`. In tests/: python -m support.record_release"""

import itertools
import json
import shutil
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.checkpoints import write_endless_llama
from support.redis_server import RedisServer
from support.release import ASKED, QUEUE, STORED, Build, post, replies, store_work
from support.servers import wait_until


def commands_for(client, key):
    """The commands that make the key again, without its expiry."""
    kind, flat = client.type(key), itertools.chain.from_iterable
    if kind == b"stream":
        return [[b"XADD", key, entry, *flat(fields.items())] for entry, fields in client.xrange(key)]
    if kind == b"hash":
        return [[b"HSET", key, *flat(client.hgetall(key).items())]]
    if kind == b"list":
        return [[b"RPUSH", key, *client.lrange(key, 0, -1)]]
    if kind == b"set":
        return [[b"SADD", key, *client.smembers(key)]]
    if kind == b"zset":
        return [[b"ZADD", key, b"+inf", member] for member in client.zrange(key, 0, -1)]  # the scores are expiries
    return [[b"SET", key, client.get(key)]]


def record(scratch):
    release = Build.release(scratch)
    shutil.copy(scratch / "deploy" / "gunicorn.conf.py", STORED)
    model = str(write_endless_llama(scratch / "tiny"))
    with RedisServer() as redis, release.server(redis) as server:
        with release.consumer(redis, model, server) as process:
            stored = {"replies": replies(server, store_work(server))}
            process.kill()  # It stays registered for a while, so that what follows waits in Redis.
        stored["engines"] = server.http.get("/status").json()["engines"]
        stored["queued_job"] = post(server, "/v1/enqueue", json=ASKED | {"idempotency_key": "queued"})["id"]
        with ThreadPoolExecutor(1) as pool:
            pool.submit(server.http.post, "/v1/generate", json=ASKED)
            wait_until(lambda: redis.client.xlen(f"headrace:{{{QUEUE}}}:live"))
            commands = [each for key in sorted(redis.client.keys()) for each in commands_for(redis.client, key)]
            server.stop(signal.SIGQUIT)
    stored["commands"] = [[word.decode(errors="surrogateescape") for word in command] for command in commands]
    return stored


def as_lines(value):
    """JSON with a line for each entry."""
    if isinstance(value, dict):
        return "{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(each)}" for name, each in value.items()) + "\n}"
    return "[\n" + ",\n".join(map(json.dumps, value)) + "\n]" if isinstance(value, list) else json.dumps(value)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sections = [f'"{name}": {as_lines(value)}' for name, value in record(Path(folder)).items()]
    text = ",\n".join(sections).replace(folder, "")
    (STORED / "redis.json").write_text(f"{{\n{text}\n}}\n")
