"""A model hub on a port of this machine, with one repository, for the hub's own client to talk to."""

import contextlib
import functools
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch
from urllib.parse import urlparse

from engine.models import source

from huggingface_hub import snapshot_download

REPO = "makers/tiny"


def client_of(address, cache):
    """Within this block, models are fetched from `address` and kept in `cache`."""
    fetch = functools.partial(snapshot_download, endpoint=address, cache_dir=cache, token=False)
    return patch.object(source, "snapshot_download", fetch)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, body=b"", status=200, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        path = urlparse(self.path).path
        if f"/{REPO}/" not in f"{path}/":
            return self.answer(status=404, X_Error_Code="GatedRepo" if "gated" in path else "RepoNotFound")
        verb, revision, *name = (
            path.partition(REPO)[2].strip("/").split("/", 2) if path.count("/") > 4 else ("", "main")
        )
        commit = self.server.branches.get(revision, revision)
        if commit not in self.server.commits:
            return self.answer(status=404, X_Error_Code="RevisionNotFound")
        folder = self.server.commits[commit]
        files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        digests = {key: hashlib.sha1(content).hexdigest() for key, content in files.items()}
        if verb == "resolve":
            return self.answer(files[name[0]], ETag=digests[name[0]], X_Repo_Commit=commit)
        if verb == "tree":
            listing = [{"type": "file", "path": key, "size": len(files[key]), "oid": digests[key]} for key in files]
        else:
            listing = {"id": REPO, "sha": commit, "siblings": [{"rfilename": key} for key in files]}
        return self.answer(json.dumps(listing).encode())

    do_HEAD = do_GET


@contextlib.contextmanager
def serving(commits, branches, cache):
    """`commits` maps hashes to folders, and `branches` names to hashes."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.commits, server.branches = commits, branches
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with client_of(f"http://127.0.0.1:{server.server_port}", cache):
                yield
        finally:
            server.shutdown()
