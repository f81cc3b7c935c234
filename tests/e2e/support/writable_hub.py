"""A loopback Hub that takes uploads and serves them back. huggingface_hub is held to it as Tonic is."""

import base64
import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import unquote, urlsplit

from mock_hub import TOKEN, running

PART_BYTES = 300_000
REPO = r"(?P<name>[^/]+/[^/]+)"
API = rf"/api/(?P<kind>model|kernel)s/{REPO}"
SITE = rf"/(?:(?P<kind>kernel)s/)?{REPO}"

Files = dict[str, bytes]


def sha256(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()


def git_hash(contents: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(contents) + contents).hexdigest()


def is_large(path: str) -> bool:
    return path.endswith((".safetensors", ".so"))


@dataclass
class Repo:
    private: bool
    commits: dict[str, Files] = field(default_factory=lambda: {"0" * 40: {".gitattributes": b"#\n"}})
    branches: dict[str, str] = field(default_factory=lambda: {"main": "0" * 40})

    def files(self, revision: str = "main") -> Files:
        return self.commits[self.branches.get(revision, revision)]


@dataclass
class State:
    """What the Hub and its storage, which is another origin, share."""

    url: str = ""
    storage_url: str = ""
    repos: dict[tuple[str, str], Repo] = field(default_factory=dict)
    objects: Files = field(default_factory=dict)
    parts: dict[tuple[str, int], bytes] = field(default_factory=dict)
    requests: Counter[str] = field(default_factory=Counter)
    # The statuses that the next requests of each action get in place of an answer. Zero cuts the connection.
    faults: dict[str, list[int]] = field(default_factory=dict)
    misplaced_tokens: int = 0
    after_verify: Callable[[], None] = lambda: None


class Server(ThreadingHTTPServer):
    def __init__(self, state: State) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.state = state
        self.url = f"http://127.0.0.1:{self.server_port}"


class Handler(BaseHTTPRequestHandler):
    server: Server

    # Those of the second group are at signed addresses, which must get no token.
    ROUTES = (
        ("POST", "/api/repos/create", "create"),
        ("POST", "/api/validate-yaml", "validate"),
        ("GET", rf"{API}(?:/revision/(?P<revision>[^/]+))?", "describe"),
        ("GET", rf"{API}/tree/(?P<revision>[^/]+)", "tree"),
        ("POST", rf"{API}/branch/(?P<branch>[^/]+)", "branch"),
        ("POST", rf"{API}/preupload/(?P<revision>[^/]+)", "preupload"),
        ("POST", rf"{API}/commit/(?P<revision>[^/]+)", "commit"),
        ("POST", rf"{SITE}\.git/info/lfs/objects/batch", "batch"),
        ("POST", "/verify", "verify"),
        ("GET HEAD", rf"{SITE}/resolve/(?P<revision>[^/]+)/(?P<path>.+)", "resolve"),
    )
    SIGNED_ROUTES = (
        ("PUT", r"/whole/(?P<oid>\w+)", "put"),
        ("PUT", r"/part/(?P<oid>\w+)/(?P<number>\d+)", "put_part"),
        ("POST", "/join", "join"),
    )

    def log_message(self, *_: object) -> None:
        pass

    def reply(self, status: int, body: Any = b"", **headers: str) -> None:
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("RateLimit", '"api";r=0;t=0' if status == 429 else '"api";r=499;t=299')
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self) -> None:
        self.hub = self.server.state
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        for route in self.ROUTES + self.SIGNED_ROUTES:
            methods, pattern, action = route
            if self.command in methods and (match := re.fullmatch(pattern, urlsplit(self.path).path)):
                names = {key: unquote(value) for key, value in match.groupdict().items() if value}
                return self.dispatch(action, names, is_signed=route in self.SIGNED_ROUTES)
        self.reply(404)

    do_HEAD = do_POST = do_PUT = do_GET

    def dispatch(self, action: str, names: dict[str, Any], is_signed: bool) -> None:
        self.hub.requests[action] += 1
        if self.hub.faults.get(action):
            if status := self.hub.faults[action].pop(0):
                self.reply(status, X_Error_Message="Out of order")
            return
        if is_signed or self.server.url != self.hub.url:
            self.hub.misplaced_tokens += "Authorization" in self.headers
        elif self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(401, X_Error_Message="Invalid credentials in Authorization header")
        if "name" in names:
            names["repo"] = self.hub.repos.get((names.pop("kind", "model"), names.pop("name")))
            if names["repo"] is None:
                return self.reply(404, X_Error_Code="RepoNotFound")
            if names.get("revision", "main") not in names["repo"].branches | names["repo"].commits:
                return self.reply(404, X_Error_Code="RevisionNotFound")
        getattr(self, action)(**names)

    def json(self, content_type: str = "application/json") -> Any:
        assert self.headers["Content-Type"] == content_type
        return json.loads(self.body)

    def create(self) -> None:
        request = self.json()
        key = (request.get("type", "model"), f"{request['organization']}/{request['name']}")
        status = 409 if key in self.hub.repos else 200
        self.hub.repos.setdefault(key, Repo(private=request.get("visibility") == "private"))
        self.reply(status, {"url": f"{self.hub.url}/{key[1]}"})

    def validate(self) -> None:
        self.reply(200, {})

    def describe(self, repo: Repo, revision: str = "main") -> None:
        siblings = [{"rfilename": path} for path in repo.files(revision)]
        commit = repo.branches.get(revision, revision)
        self.reply(200, {"id": "", "private": repo.private, "sha": commit, "siblings": siblings})

    def tree(self, repo: Repo, revision: str) -> None:
        entries = []
        for path, contents in repo.files(revision).items():
            entries.append({"type": "file", "path": path, "size": len(contents), "oid": git_hash(contents)})
            if is_large(path):
                entries[-1] |= {
                    "oid": "1" * 40,
                    "lfs": {"oid": sha256(contents), "size": len(contents), "pointerSize": 131},
                }
        self.reply(200, entries)

    def branch(self, repo: Repo, branch: str) -> None:
        status = 409 if branch in repo.branches else 200
        repo.branches.setdefault(branch, repo.branches["main"])
        self.reply(status, {})

    def preupload(self, repo: Repo, revision: str) -> None:
        answers = []
        for file in self.json()["files"]:
            assert len(base64.b64decode(file["sample"])) == min(file["size"], 512)
            mode = "lfs" if is_large(file["path"]) else "regular"
            answers.append({"path": file["path"], "uploadMode": mode, "shouldIgnore": False})
        self.reply(200, {"files": answers})

    def batch(self, repo: Repo) -> None:
        request = self.json("application/vnd.git-lfs+json")
        assert (request["operation"], request["hash_algo"]) == ("upload", "sha256")
        for entry in request["objects"]:
            oid, parts = entry["oid"], -(-entry["size"] // PART_BYTES)
            upload: dict[str, Any] = {"href": f"{self.hub.storage_url}/whole/{oid}"}
            if parts > 1:
                assert "multipart" in request["transfers"]
                urls = {f"{n:05}": f"{self.hub.storage_url}/part/{oid}/{n}" for n in range(parts, 0, -1)}
                upload = {"href": f"{self.hub.url}/join", "header": {"chunk_size": str(PART_BYTES), **urls}}
            if oid not in self.hub.objects:
                entry["actions"] = {"upload": upload, "verify": {"href": f"{self.hub.url}/verify"}}
        self.reply(200, {"objects": request["objects"]})

    def put(self, oid: str) -> None:
        assert sha256(self.body) == oid
        self.hub.objects[oid] = self.body
        self.reply(200)

    def put_part(self, oid: str, number: str) -> None:
        self.hub.parts[oid, int(number)] = self.body
        self.reply(200, ETag=f'"{git_hash(self.body)}"')

    def join(self) -> None:
        request = self.json("application/vnd.git-lfs+json")
        parts = [self.hub.parts[request["oid"], part["partNumber"]] for part in request["parts"]]
        assert [part["etag"] for part in request["parts"]] == [f'"{git_hash(part)}"' for part in parts]
        self.body = b"".join(parts)
        self.put(request["oid"])

    def verify(self) -> None:
        request = json.loads(self.body)
        assert len(self.hub.objects[request["oid"]]) == request["size"]
        self.hub.after_verify()
        self.reply(200, {})

    def commit(self, repo: Repo, revision: str) -> None:
        assert self.headers["Content-Type"] == "application/x-ndjson"
        header, *lines = map(json.loads, self.body.splitlines())
        assert header["key"] == "header"
        assert header["value"]["summary"]
        files = dict(repo.files(revision))
        for line in lines:
            path = line["value"]["path"]
            if line["key"] == "deletedFile":
                del files[path]
            elif is_large(path):
                assert line["key"] == "lfsFile"
                files[path] = self.hub.objects[line["value"]["oid"]]
            else:
                files[path] = base64.b64decode(line["value"]["content"], validate=True)
        commit = repo.branches[revision] = f"{len(repo.commits):040}"
        repo.commits[commit] = files
        self.reply(200, {"commitOid": commit, "commitUrl": f"{self.hub.url}/owner/name/commit/{commit}"})

    def resolve(self, repo: Repo, revision: str, path: str) -> None:
        commit = repo.branches.get(revision, revision)
        if (contents := repo.files(revision).get(path)) is None:
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        etag = sha256(contents) if is_large(path) else git_hash(contents)
        self.reply(200, contents, X_Repo_Commit=commit, ETag=f'"{etag}"')


@contextmanager
def writable_hub() -> Iterator[State]:
    state = State()
    with running(Server(state)) as hub, running(Server(state)) as storage:
        state.url, state.storage_url = hub.url, storage.url
        yield state
