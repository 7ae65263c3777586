"""The last release and today's code as processes on one Redis queue, and work for them to exchange."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import headrace
from support.redis_server import consumer
from support.servers import REPOSITORY, START_TIMEOUT_S, Server, wait_until

COMMIT = "9bb83fb"
STORED = REPOSITORY / "tests" / "releases" / "stored"
QUEUE = "tests"

GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
# Log-probabilities give a job parts, and so a record of version 2.
ASKED = {"prompt": "the river é龘", "logprobs": True, "top_logprobs": 2, "stop": ["never"], **GREEDY}
REFUSED = {"prompt": [900_000], **GREEDY}


def is_in_history():
    """Not in a shallow clone or an sdist."""
    command = ["git", "cat-file", "-e", f"{COMMIT}^{{commit}}"]
    return bool(shutil.which("git")) and subprocess.run(command, cwd=REPOSITORY, capture_output=True).returncode == 0


class Build:
    """Starts processes from the package in `source`, and checks that they have imported that one."""

    def __init__(self, source, scratch, **env):
        self.source = source
        self._scratch = scratch
        path = os.pathsep.join([str(Path(__file__).with_name("origin_site")), str(source)])
        self._env = {"PYTHONPATH": path, "TEST_ORIGINS": str(scratch), "WEB_CONCURRENCY": "1", **env}

    @classmethod
    def today(cls, scratch):
        return cls(Path(headrace.__file__).parents[1], scratch)

    @classmethod
    def release(cls, scratch):
        archive = subprocess.check_output(["git", "archive", COMMIT], cwd=REPOSITORY)
        subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
        return cls(scratch / "src", scratch, XDG_CACHE_HOME=str(scratch / "cache"))

    @contextlib.contextmanager
    def server(self, redis):
        """Under gunicorn, with the configuration file that the release's users have copied."""
        command = [sys.executable, "-P", "-m", "gunicorn", "-c", STORED / "gunicorn.conf.py", "-b", "127.0.0.1:0"]
        with Server(command, env=self._env, bridge=redis.url, queue=QUEUE) as server:
            self._check_origin(server.process.pid)
            yield server

    @contextlib.contextmanager
    def consumer(self, redis, model, server):
        """Entered once `server` sees it ready. The reference kernels need no compiling."""
        settings = {"queue": QUEUE, "kernels": "reference", "device": "cpu", "threads": 1, "engine_timeout": 30}
        with consumer(model, redis.url, str(self._scratch), self._env, **settings) as process:

            def ready():
                assert process.poll() is None, process.log()
                engines = server.http.get("/status").json().get("engines", [])
                return [engine for engine in engines if (engine["pid"], engine["state"]) == (process.pid, "ready")]

            (engine,) = wait_until(ready, START_TIMEOUT_S, "the consumer")
            self._check_origin(process.pid)
            self._check_origin(engine["workers"][0]["pid"])
            yield process
            process.terminate()  # so that it leaves the registry at once
            process.wait(60)

    def _check_origin(self, pid):
        assert (self._scratch / str(pid)).read_text() == str(self.source / "headrace" / "__init__.py")


def post(server, path, **options):
    return server.http.post(path, **options).raise_for_status().json()


def generate(server, body):
    """A live stream's tokens, text and log-probabilities, which do not depend on how it was cut into chunks."""
    lines = server.http.post("/v1/generate", json=body).raise_for_status().content.splitlines()
    chunks = [json.loads(line.removeprefix(b"data:")) for line in lines if line.startswith(b"data: {")]
    return {
        "token_ids": [token for chunk in chunks for token in chunk.get("token_ids", [])],
        "text": "".join(chunk.get("text", "") for chunk in chunks),
        "logprobs": [logprob for chunk in chunks for logprob in chunk.get("logprobs", [])],
        "finish_reason": chunks[-1]["finish_reason"],
    }


def approximately(value):
    """The last bits of the reference kernels' log-probabilities depend on the batch."""
    if isinstance(value, dict):
        return {name: approximately(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(approximately, value))
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value


def ended_job(server, job_id):
    return server.http.get(f"/v1/jobs/{job_id}", params={"wait": 60}).raise_for_status().json()


def upload(server):
    """A batch file with a line that is answered and one that the engine refuses."""
    bodies = {"good": {"prompt": ASKED["prompt"], **GREEDY}, "bad": REFUSED}
    lines = [json.dumps({"custom_id": name, "url": "/v1/completions", "body": body}) for name, body in bodies.items()]
    return post(server, "/v1/files", files={"file": ("é.jsonl", "\n".join(lines))}, data={"purpose": "batch"})["id"]


def ended_batch(server, file_id):
    order = {"input_file_id": file_id, "endpoint": "/v1/completions", "metadata": {"team": "é"}}
    path = f"/v1/batches/{post(server, '/v1/batches', json=order)['id']}"
    wait_until(lambda: server.http.get(path).json()["status"] != "in_progress", 60, "the batch")
    return server.http.get(path).json()


def store_work(server):
    """Runs a job, a job that dies, and a batch. Returns the paths at which they and their files are read."""
    jobs = [ended_job(server, post(server, "/v1/enqueue", json=body)["id"]) for body in (ASKED, REFUSED)]
    batch = ended_batch(server, upload(server))
    assert [job["status"] for job in jobs] == ["completed", "dead"]
    assert batch["request_counts"] == {"total": 2, "completed": 1, "failed": 1}
    files = [f"/v1/files/{batch[f'{kind}_file_id']}" for kind in ("input", "output", "error")]
    contents = [f"{path}/content" for path in files]
    return [*(f"/v1/jobs/{job['id']}" for job in jobs), f"/v1/batches/{batch['id']}", *files, *contents]


def replies(server, paths):
    """Each as a list of JSON lines."""
    bodies = {path: server.http.get(path).raise_for_status().content for path in paths}
    return {path: [json.loads(line) for line in body.splitlines()] for path, body in bodies.items()}


def without_additions(new, old):
    """`new`, less the fields that `old` lacks: a later release may add some."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {name: without_additions(value, old[name]) for name, value in new.items() if name in old}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(without_additions, new, old))
    return new
