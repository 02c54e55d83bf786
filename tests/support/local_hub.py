"""A mock of the Hugging Face Hub on loopback, with only the endpoints that downloads and uploads need."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMMIT, OLD_COMMIT, TOKEN = "c" * 40, "d" * 40, "hf_not_a_real_token"


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments): ...

    def reply(self, body, status=200, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def do_GET(self):
        name, rest = re.match(r"(?:/api/models)?/([^/]+/[^/?]+)([^?]*)", unquote(self.path)).groups()
        if name == "org/gated":
            return self.reply({}, 403, X_Error_Code="GatedRepo")
        if name.startswith("status/"):
            return self.reply({}, int(name.removeprefix("status/")))
        if name not in self.server.repositories:
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        revision = rest.split("/")[2] if rest.count("/") > 1 else "main"
        if revision not in ("main", COMMIT, "old", OLD_COMMIT):
            return self.reply({}, 404, X_Error_Code="RevisionNotFound")
        commit = OLD_COMMIT if revision in ("old", OLD_COMMIT) else COMMIT
        files = self.server.repositories[name] | (self.server.old_files if commit == OLD_COMMIT else {})
        if rest.startswith("/tree/"):
            return self.reply(
                [
                    {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                    for path, data in files.items()
                ]
            )
        if not rest.startswith("/resolve/"):
            siblings = [{"rfilename": path} for path in files]
            return self.reply(
                {"id": name, "sha": commit, "private": self.server.private.get(name, False), "siblings": siblings}
            )
        path = rest.split("/", 3)[3]
        self.server.fetched.add(path)
        return self.reply(files[path], X_Repo_Commit=commit, ETag=hashlib.sha1(files[path]).hexdigest())

    do_HEAD = do_GET

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/validate-yaml":
            return self.reply({})
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply({"error": f"Bad {self.headers['Authorization']}"}, 401)
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            if name not in self.server.repositories:
                self.server.repositories[name] = {}
                self.server.private[name] = asked.get("private") or asked.get("visibility") == "private"
            return self.reply({"url": f"{self.server.address}/{name}"})
        name, action = re.match(r"/api/models/([^/]+/[^/]+)/(\w+)", self.path).groups()
        if action == "preupload":
            return self.reply(
                {
                    "files": [
                        file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]
                    ]
                }
            )
        files = self.server.repositories[name]
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        self.server.commits += 1
        return self.reply({"commitUrl": f"{self.server.address}/{name}/commit/{COMMIT}", "commitOid": COMMIT})


@contextmanager
def local_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repositories, server.private, server.fetched, server.old_files = {}, {}, set(), {}
        server.commits = 0
        server.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
