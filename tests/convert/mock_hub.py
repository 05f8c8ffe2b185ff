"""A hub on loopback. Its client reads the address at import, so whatever uses it runs in a child process."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@cache
def digest(content):
    return hashlib.sha1(content).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.refs = {}, {}
        self.downloads = []  # the name of each file sent whole
        self.ranges = []  # the token, name, start and end of each ranged read
        self.before_download = lambda name: None
        self.claimed_sizes = {}  # by file name, for the listing alone

    def publish(self, repo, files, branch="main"):
        """Returns the commit."""
        files = {name: text.encode() if isinstance(text, str) else text for name, text in files.items()}
        commit = digest(repr(sorted(files.items())).encode())
        self.commits.setdefault(repo, {})[commit] = files
        self.refs[repo, branch] = commit
        return commit

    def environment(self, cache):
        address = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}"}
        folders = {"HF_HOME": str(cache), "HF_HUB_CACHE": str(cache / "hub")}
        return address | folders | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        repo, verb, revision, file = re.match(pattern, unquote(urlsplit(self.path).path)).groups()
        hub = self.server
        if repo not in hub.commits:
            return self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        commit = hub.refs.get((repo, revision or "main"), revision)
        if (files := hub.commits[repo].get(commit)) is None:
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if verb == "resolve" and repo.endswith("gated"):
            return self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        if verb != "resolve" and repo.endswith("unlisted"):
            return self.reply(404, b"", {})
        if verb == "resolve":
            if self.command == "GET":
                hub.before_download(file)
                if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                    start, end = int(asked[1]), int(asked[2]) + 1
                    hub.ranges.append((self.headers.get("Authorization"), file, start, end))
                    return self.reply(206, files[file][start:end], {})
                hub.downloads.append(file)
            return self.reply(200, files[file], {"X-Repo-Commit": commit, "ETag": digest(files[file])})
        tree = [
            {"type": "file", "path": name, "size": hub.claimed_sizes.get(name, len(content)), "oid": digest(content)}
            for name, content in files.items()
        ]
        info = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        self.reply(200, json.dumps(tree if verb == "tree" else info).encode(), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextmanager
def mock_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
