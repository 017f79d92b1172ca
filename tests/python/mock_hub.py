"""A Hugging Face hub on loopback, which serves config.json files."""

import hashlib
import http.server
import json
import threading
import urllib.parse
from pathlib import Path


def commit_of(body):
    return hashlib.sha1(b"commit " + body).hexdigest()


def etag_of(body):
    return hashlib.sha1(b"blob %d\0" % len(body) + body).hexdigest()


def put_in_cache(cache, name, config):
    folder, body = Path(cache, "models--" + name.replace("/", "--")), json.dumps(config).encode()
    for path, content in [
        (folder / "refs/main", commit_of(body).encode()),
        (folder / "snapshots" / commit_of(body) / "config.json", body),
    ]:
        path.parent.mkdir(parents=True)
        path.write_bytes(content)


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append((self.command, self.path, self.headers.get("Authorization")))
        status, headers, body = hub.answer(self.command, urllib.parse.urlsplit(self.path).path)
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


class MockHub(http.server.ThreadingHTTPServer):
    """A test may replace `answer`, which gives a status, headers and a body."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.requests = {}, []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def publish(self, name, config, revision="main", code=None):
        """Returns the commit."""
        body = json.dumps(config).encode()
        files = {"config.json": body} | {key: text.encode() for key, text in (code or {}).items()}
        commit = commit_of(b"".join(files.values()))
        self.files[name, revision] = self.files[name, commit] = commit, files
        return commit

    def answer(self, method, path):
        name, _, rest = path[1:].partition("/resolve/")
        revision, _, file = rest.partition("/")
        key = name, urllib.parse.unquote(revision)
        if key not in self.files:
            known = any(name == each for each, _ in self.files)
            return 404, {"X-Error-Code": "RevisionNotFound" if known else "RepoNotFound"}, b""
        commit, files = self.files[key]
        if file not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{etag_of(files[file])}"'}, files[file]

    def methods(self):
        """Of the requests since it was last asked."""
        seen, self.requests = self.requests, []
        return " ".join(method for method, _, _ in seen)

    def handle_error(self, request, client_address):
        """Clients hang up on purpose."""

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()
