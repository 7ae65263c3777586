"""A stand-in for the Hugging Face hub, on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "a" * 40


class MockHub(ThreadingHTTPServer):
    """Serves `files` as every repository. `refusals` maps a path's ending to a status and the hub's error code."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.refs = {"main": COMMIT}
        self.other_commits = {}  # their files
        self.refusals = {}
        self.is_busy = []  # a path's ending, a status and headers; each answers once
        self.may_send_weights = threading.Event()
        self.may_send_weights.set()
        self.paths = []
        self.downloads = []
        self.was_asked = threading.Event()
        self.may_answer = threading.Event()
        self.may_answer.set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.may_send_weights.set()
        self.may_answer.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Tests kill clients in mid-request."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.paths.append(path)
        hub.was_asked.set()
        hub.may_answer.wait()
        if hub.is_busy and path.endswith(hub.is_busy[0][0]):
            _, status, headers = hub.is_busy.pop(0)
            self.answer(status, b"{}", headers)
        elif refusal := next((refusal for ending, refusal in hub.refusals.items() if path.endswith(ending)), None):
            self.answer(refusal[0], b"{}", {"X-Error-Code": refusal[1]})
        elif found := re.search("/(?:tree|resolve)/([^/]+)/?(.*)", path):
            self.answer_from(hub.refs.get(found[1], found[1]), found[2])
        else:
            # Another commit than the files', as when the branch moves in between, or a mirror holds an older copy.
            self.answer(200, json.dumps({"id": "owner/model", "sha": "f" * 40}).encode(), {})

    do_HEAD = do_GET

    def answer_from(self, commit, name):
        hub = self.server
        files = hub.files if commit == COMMIT else hub.other_commits.get(commit)
        if files is None:
            self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        elif not name:
            tree = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in files.items()]
            self.answer(200, json.dumps(tree).encode(), {})
        elif name in files:
            if self.command == "GET":
                hub.downloads.append(name)
            etag = hashlib.sha256(files[name]).hexdigest()
            self.answer(200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{etag}"'})
        else:
            self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound"})

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            if self.path.endswith(".safetensors"):
                self.server.may_send_weights.wait()
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def only_hub(folder, monkeypatch):
    """Child processes see an empty download cache, and no hub but this one."""
    with contextlib.closing(MockHub()) as hub:
        for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(folder / "hf"))
        monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "200")
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield hub


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
