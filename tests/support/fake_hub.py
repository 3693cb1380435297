"""A loopback server that implements the subset of the Hub's API for uploading and downloading one model."""

import base64
import hashlib
import json
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

COMMIT = "c" * 40


class HubRequestHandler(BaseHTTPRequestHandler):
    def send_body(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        parts, base_url = urlparse(self.path).path.split("/"), f"http://127.0.0.1:{self.server.server_port}"
        if parts[-1] == "create":
            request = json.loads(body)
            self.send_body({"url": f"{base_url}/{request['organization']}/{request['name']}"})
        elif "preupload" in parts:
            upload_fields = {"uploadMode": "regular", "shouldIgnore": False}
            self.send_body({"files": [{"path": file["path"], **upload_fields} for file in json.loads(body)["files"]]})
        elif "commit" in parts:
            repo = "/".join(parts[3:5])
            for entry in map(json.loads, body.splitlines()):
                if entry["key"] == "file":
                    file = entry["value"]
                    self.server.repos.setdefault(repo, {})[file["path"]] = base64.b64decode(file["content"])
            self.send_body({"commitUrl": f"{base_url}/{repo}/commit/{COMMIT}", "commitOid": COMMIT})
        else:
            self.send_body({})

    def do_GET(self):
        parts = urlparse(self.path).path.split("/")
        if parts[1] == "api":
            model_info = {"id": "/".join(parts[3:5]), "sha": COMMIT, "siblings": []}
            return self.send_body([] if "tree" in parts else model_info)
        content = self.server.repos.get("/".join(parts[1:3]), {}).get("/".join(parts[5:]))
        if content is None:
            return self.send_body({}, 404, X_Error_Code="EntryNotFound")
        self.send_body(content, ETag=hashlib.sha1(content).hexdigest())

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serve_fake_hub():
    """Yield the server's URL and its repositories, as `{repo_id: {path: content}}`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler) as server:
        server.repos = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.repos
        finally:
            server.shutdown()


def add_to_hub_cache(cache_directory, repo_id, commit, source_directory):
    """Store a directory as the downloaded main branch of `repo_id`."""
    repository = cache_directory / f"models--{repo_id.replace('/', '--')}"
    shutil.copytree(source_directory, repository / "snapshots" / commit)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs/main").write_text(commit)
