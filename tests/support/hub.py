"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "a" * 40


class MockHub(ThreadingHTTPServer):
    """Serves `files` as every repository. `refusals` maps a path's ending to a status and the hub's error code."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.refusals = {}
        self.paths = []
        self.downloads = []
        self.was_asked = threading.Event()
        self.may_answer = threading.Event()
        self.may_answer.set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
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
        if refusal := next((refusal for ending, refusal in hub.refusals.items() if path.endswith(ending)), None):
            self.answer(refusal[0], b"{}", {"X-Error-Code": refusal[1]})
        elif path.endswith(f"/tree/{COMMIT}"):
            tree = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in hub.files.items()]
            self.answer(200, json.dumps(tree).encode(), {})
        elif path.startswith("/api/models/") and "/tree/" not in path:
            # Another commit than the files', as when the branch moves in between, or a mirror holds an older copy.
            self.answer(200, json.dumps({"id": "owner/model", "sha": "b" * 40}).encode(), {})
        elif (name := path.rpartition("/")[2]) in hub.files:
            if self.command == "GET":
                hub.downloads.append(name)
            etag = hashlib.sha256(hub.files[name]).hexdigest()
            self.answer(200, hub.files[name], {"X-Repo-Commit": COMMIT, "ETag": f'"{etag}"'})
        else:
            self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
