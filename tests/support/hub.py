"""A stand-in Hugging Face Hub that the real `huggingface_hub` client can talk to.

    with serve_hub(tmp_path / "hub") as hub:
        hub.publish("me/tiny", folder)
        env = {**os.environ, **hub.env(tmp_path / "home")}
        subprocess.run([..., "--model", "me/tiny"], env=env)

Like the real one, it redirects large files to a second host name, and takes them through Git LFS.
"""

import base64
import hashlib
import json
import re
import shutil
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

TOKEN = "hf_standInTokenThatMustNeverLeak"
CHUNK = 2**16


@dataclass
class Repo:
    private: bool = False
    gated: bool = False
    branches: dict = field(default_factory=dict)  # name -> commit
    commits: dict = field(default_factory=dict)  # commit -> path -> SHA-256 of its content

    @property
    def files(self):
        return self.commits[self.branches["main"]]

    def commit(self, files, branch="main"):
        sha = hashlib.sha1(json.dumps([len(self.commits), files]).encode()).hexdigest()
        self.commits[sha], self.branches[branch] = files, sha
        return sha


class Hub(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, folder, address):
        super().__init__(address, Handler)
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.token = TOKEN
        self.repos = {}
        self.lock = threading.Lock()
        self.bytes_served = 0  # of weights
        self.bytes_received = 0
        self.resolved = Counter()  # by file: the requests that the real Hub counts
        self.storage_saw_token = False
        # Faults for tests to switch on.
        self.refusals = {}  # route's action -> the statuses of its next answers; 200 is as usual
        self.signature = 0  # a change makes the addresses that were handed out expire
        self.honours_ranges = True
        self.break_after = None  # each response of weights is cut off after this many bytes
        self.stall_at = None  # once bytes_served or bytes_received has come this far, hang
        self.stalled = threading.Event()
        self.closing = threading.Event()

    @property
    def url(self):
        return f"http://{self.server_address[0]}:{self.server_address[1]}"

    def env(self, home, *, token=True, host=None):
        """Variables that point a process at this Hub, with its caches under `home`.

        `host` is the address by which that process reaches the server, if not the bound one.
        """
        return {
            "HF_ENDPOINT": f"http://{host}:{self.server_address[1]}" if host else self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(Path(home, "hub")),
            "HF_TOKEN": self.token if token else "",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "CACHE_DIR": "",
            "no_proxy": "*",
        }

    def publish(self, name, folder, *, branch="main", **access):
        """Commit a folder as the repo `name` (`private=`, `gated=`), and return the commit."""
        files = {}
        for path in sorted(Path(folder).rglob("[!.]*")):
            if path.is_file():
                with path.open("rb") as file:
                    oid = hashlib.file_digest(file, "sha256").hexdigest()
                shutil.copyfile(path, self.folder / oid)
                files[str(path.relative_to(folder))] = oid
        return self.repos.setdefault(name, Repo(**access)).commit(files, branch)

    def read(self, name, path):
        return (self.folder / self.repos[name].files[path]).read_bytes()

    def count(self, counter, size):
        with self.lock:
            total = getattr(self, counter)
            stall = self.stall_at is not None and total >= self.stall_at
            setattr(self, counter, total if stall else total + size)
        if stall:
            self.stalled.set()
            self.closing.wait()
            raise ConnectionAbortedError


@contextmanager
def serve_hub(folder, host="127.0.0.1", port=0):
    """Run a Hub on a thread of this process. It keeps its files in `folder`."""
    with Hub(folder, (host, port)) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()


class Refusal(Exception):
    """An HTTP status, and the Hub's code for the error."""


def is_large(path):
    return path.endswith((".safetensors", ".bin", ".parquet"))


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    NAME = r"((?:datasets/)?[^/]+/[^/]+)"  # A dataset is kept as datasets/OWNER/NAME.
    API = "/api/(?:models/|(?=datasets/))" + NAME
    ROUTES = (
        ("GET", r"/api/whoami-v2", "whoami"),
        ("POST", r"/api/validate-yaml", "validate_card"),
        ("POST", r"/api/repos/create", "create"),
        ("GET", rf"{API}(?:/revision/([^/]+))?", "info"),
        ("GET", rf"{API}/tree/([^/]+)", "tree"),
        ("POST", rf"{API}/preupload/([^/]+)", "preupload"),
        ("POST", rf"{API}/commit/([^/]+)", "commit"),
        ("POST", rf"/{NAME}\.git/info/lfs/objects/batch", "batch"),
        ("PUT", r"/blobs/([0-9a-f]{64})", "receive"),
        ("GET HEAD", r"/blobs/([0-9a-f]{64})", "storage"),
        ("GET HEAD", rf"/{NAME}/resolve/([^/]+)/(.+)", "resolve"),
    )

    def route(self):
        self.hub = self.server
        self.base = f"http://{self.headers['Host']}"
        self.known_commit = {}
        if self.command == "POST":
            self.body = self.rfile.read(int(self.headers["Content-Length"]))
        try:
            for methods, pattern, action in self.ROUTES:
                found = re.fullmatch(pattern, urlsplit(self.path).path)
                if found and self.command in methods.split():
                    if (queue := self.hub.refusals.get(action)) and (code := queue.pop(0)) > 200:
                        return self.reply({"error": "Not now"}, code, {"Retry-After": 7})
                    return getattr(self, action)(*(g and unquote(g) for g in found.groups()))
            raise Refusal(404, "NoSuchRoute")
        except Refusal as refusal:
            status, code = refusal.args
            self.reply({"error": code}, status, {"X-Error-Code": code, **self.known_commit})

    do_GET = do_HEAD = do_POST = do_PUT = route

    def handle(self):
        try:
            super().handle()
        except ConnectionError:
            self.close_connection = True

    def log_message(self, *_):
        pass

    def start(self, status, size, headers):
        self.send_response(status)
        for name, value in {"Content-Length": size, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def reply(self, value, status=200, headers=None):
        data = json.dumps(value).encode()
        self.start(status, len(data), {"Content-Type": "application/json", **(headers or {})})
        if self.command != "HEAD":
            self.wfile.write(data)

    @property
    def signed_in(self):
        return self.headers["Authorization"] == f"Bearer {self.hub.token}"

    def require_token(self):
        if not self.signed_in:
            raise Refusal(401, "Unauthorized")

    def find(self, name, revision=None):
        repo = self.hub.repos.get(name)
        if repo is None or (repo.private and not self.signed_in):
            raise Refusal(404 if self.signed_in else 401, "RepoNotFound")
        sha = repo.branches.get(revision or "main", revision)
        if sha not in repo.commits:
            raise Refusal(404, "RevisionNotFound")
        return repo, sha

    def size(self, oid):
        return (self.hub.folder / oid).stat().st_size

    def whoami(self):
        self.require_token()
        self.reply({"type": "user", "name": "me", "orgs": []})

    def validate_card(self):
        card = json.loads(self.body)["content"]
        if re.match(r"---\s*\n(?:(?!---).*\n)*base_model: [./]", card):
            error = {"message": '"base_model" is not valid. Use a model id.'}
            return self.reply({"errors": [error], "warnings": []}, 400)
        self.reply({"errors": [], "warnings": []})

    def create(self):
        self.require_token()
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        name = f"datasets/{name}" if asked.get("type") == "dataset" else name
        existed = name in self.hub.repos
        if not existed:
            self.hub.repos[name] = Repo(private=asked.get("visibility") == "private")
            self.hub.repos[name].commit({})
        self.reply({"url": f"{self.base}/{name}"}, 409 if existed else 200)

    def info(self, name, revision):
        repo, sha = self.find(name, revision)
        siblings = [{"rfilename": path} for path in repo.commits[sha]]
        access = {"private": repo.private, "gated": repo.gated and "manual"}
        self.reply({"id": name, "sha": sha, **access, "siblings": siblings})

    def tree(self, name, revision):
        repo, sha = self.find(name, revision)
        self.reply(
            [
                {"type": "file", "path": path, "size": self.size(oid), "oid": oid[:40]}
                for path, oid in repo.commits[sha].items()
            ]
        )

    def resolve(self, name, revision, path):
        repo, sha = self.find(name, revision)
        with self.hub.lock:
            self.hub.resolved[path] += 1
        if repo.gated and not self.signed_in:
            raise Refusal(401, "GatedRepo")
        self.known_commit = {"X-Repo-Commit": sha}
        if (oid := repo.commits[sha].get(path)) is None:
            raise Refusal(404, "EntryNotFound")
        if not is_large(path):
            return self.send_blob(oid, is_weights=False)
        linked = {"X-Linked-Etag": f'"{oid}"', "X-Linked-Size": self.size(oid)}
        elsewhere = self.base.replace("127.0.0.1", "localhost")
        address = f"{elsewhere}/blobs/{oid}?signed={self.hub.signature}"
        self.start(302, 0, {"Location": address, **linked, **self.known_commit})

    def storage(self, oid):
        self.hub.storage_saw_token |= self.signed_in
        if urlsplit(self.path).query != f"signed={self.hub.signature}":
            raise Refusal(403, "Expired")
        self.send_blob(oid)

    def send_blob(self, oid, is_weights=True):
        total = self.size(oid)
        start, stop, status = 0, total, 200
        headers = {"ETag": f'"{oid}"', **self.known_commit}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if wanted and self.hub.honours_ranges:
            start, stop, status = int(wanted[1]), min(int(wanted[2] or total) + 1, total), 206
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{total}"
        self.start(status, stop - start, headers)
        if self.command == "HEAD":
            return
        if is_weights and self.hub.break_after is not None and stop - start > self.hub.break_after:
            stop, self.close_connection = start + self.hub.break_after, True
        with (self.hub.folder / oid).open("rb") as file:
            file.seek(start)
            while chunk := file.read(min(CHUNK, stop - file.tell())):
                if is_weights:
                    self.hub.count("bytes_served", len(chunk))
                self.wfile.write(chunk)

    def preupload(self, name, revision):
        self.require_token()
        repo, sha = self.find(name, revision)
        answers = []
        for path in (file["path"] for file in json.loads(self.body)["files"]):
            oid = repo.commits[sha].get(path)
            if oid and not is_large(path):
                data = (self.hub.folder / oid).read_bytes()
                oid = hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()
            mode = "lfs" if is_large(path) else "regular"
            answers.append({"path": path, "uploadMode": mode, "shouldIgnore": False, "oid": oid})
        self.reply({"files": answers})

    def batch(self, name):
        self.require_token()
        self.find(name)
        objects = json.loads(self.body)["objects"]
        for blob in objects:
            if not (self.hub.folder / blob["oid"]).exists():
                blob["actions"] = {"upload": {"href": f"{self.base}/blobs/{blob['oid']}"}}
        self.reply({"transfer": "basic", "objects": objects})

    def receive(self, oid):
        size = int(self.headers["Content-Length"])
        self.hub.count("bytes_received", size)
        data = self.rfile.read(size)
        if hashlib.sha256(data).hexdigest() != oid:
            raise Refusal(400, "WrongHash")
        (self.hub.folder / oid).write_bytes(data)
        self.reply({})

    def commit(self, name, revision):
        self.require_token()
        repo, sha = self.find(name, revision)
        files = dict(repo.commits[sha])
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "file":
                data = base64.b64decode(value["content"])
                files[value["path"]] = hashlib.sha256(data).hexdigest()
                (self.hub.folder / files[value["path"]]).write_bytes(data)
            elif kind == "lfsFile":
                if not (self.hub.folder / value["oid"]).exists():
                    raise Refusal(400, "LfsObjectMissing")
                files[value["path"]] = value["oid"]
            elif kind == "deletedFile":
                del files[value["path"]]
        sha = repo.commit(files, revision)
        self.reply({"commitOid": sha, "commitUrl": f"{self.base}/{name}/commit/{sha}"})
