"""A loopback Hub that serves folders as gated data sets, as awkwardly as the real one can."""

import hashlib
import json
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

TOKEN = "hf_dummy"
PAGE_ENTRIES = 4
PARQUET_COMMIT = "f" * 40


class Server(ThreadingHTTPServer):
    """The Hub itself, or the store that it redirects downloads to.

    `root` holds OWNER/NAME folders, and OWNER/NAME@parquet for the branch refs/convert/parquet.
    """

    def __init__(self, root: Path, store: "Server | None") -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.store = root, store
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commit = "a" * 40
        self.token = TOKEN
        self.is_gated = True
        self.signature = "first"  # Changing the store's makes the addresses that were handed out expire.
        self.before_download: Callable[[int], None] = lambda _offset: None
        self.events: Counter[str] = Counter()
        self.lock = threading.Lock()

    def count(self, event: str, amount: int = 1) -> int:
        with self.lock:
            self.events[event] += amount
            return self.events[event]


class Handler(BaseHTTPRequestHandler):
    server: Server

    def log_message(self, *_: object) -> None:
        pass

    def reply(self, status: int, headers: dict[str, str], body: bytes = b"", sent: int | None = None) -> None:
        self.send_response(status)
        if self.server.store is not None:
            headers = {"RateLimit": '"api";r=499;t=299'} | headers
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        names = [unquote(name) for name in url.path.split("/")[1:]]
        query = dict(parse_qsl(url.query))
        if self.server.store is None:
            return self.download(self.server.root.joinpath(*names), query)
        request = self.server.count("request")
        if request in (2, 9):
            self.server.count("429")
            return self.reply(429, {"RateLimit": '"api";r=0;t=0'})
        if request == 5:
            return self.reply(502, {})
        if self.headers["Authorization"] not in (None, f"Bearer {self.server.token}"):
            return self.reply(401, {"X-Error-Message": "Invalid credentials in Authorization header"})

        is_api = names[0] == "api"
        has_kind = is_api or names[0] == "datasets"  # A model's files have none.
        owner, name, _, revision, *path = names[is_api + has_kind :]
        if revision in ("refs/convert/parquet", PARQUET_COMMIT):
            repo, commit = f"{owner}/{name}@parquet", PARQUET_COMMIT
        elif revision == "main" or len(revision) == 40 or revision == self.server.commit:
            repo, commit = f"{owner}/{name}", self.server.commit
        else:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})

        if is_api:
            self.list_files(self.server.root / repo, path, int(query.get("cursor", 0)))
        elif self.server.is_gated and "Authorization" not in self.headers:
            self.reply(401, {"X-Error-Code": "GatedRepo"})
        else:
            self.server.count("resolve")
            signed = urlencode(
                {"signature": self.server.store.signature, "range": self.headers["Range"] or ""}
            )
            location = f"{self.server.store.url}/{quote('/'.join([repo, *path]))}?{signed}"
            self.reply(302, {"Location": location, "X-Repo-Commit": commit})

    do_HEAD = do_GET

    def list_files(self, repo: Path, folder: list[str], start: int) -> None:
        if not repo.joinpath(*folder).is_dir():
            return self.reply(404, {"X-Error-Code": "EntryNotFound" if repo.is_dir() else "RepoNotFound"})
        paths = sorted(repo.joinpath(*folder).rglob("*"), reverse=True)
        entries = []
        for path in paths[start : start + PAGE_ENTRIES]:
            entry = {"type": "directory", "path": str(path.relative_to(repo)), "oid": "0" * 40, "size": 0}
            if path.is_file():
                stored = {"oid": hashlib.sha256(path.read_bytes()).hexdigest(), "size": path.stat().st_size}
                entry |= {"type": "file", "size": stored["size"], "lfs": stored}
            entries.append(entry)
        more = f"{self.server.url}{urlsplit(self.path).path}?recursive=true&cursor={start + PAGE_ENTRIES}"
        self.server.count("page")
        headers = {"Link": f'<{more}>; rel="next"'} if start + PAGE_ENTRIES < len(paths) else {}
        self.reply(200, headers, json.dumps(entries).encode())

    def download(self, path: Path, signed: dict[str, str]) -> None:
        if "Authorization" in self.headers:
            self.server.count("token")
        start, end = self.headers.get("Range", "0-").removeprefix("bytes=").split("-")
        first, last = int(start), int(end or path.stat().st_size - 1)
        self.server.before_download(first)
        if signed["signature"] != self.server.signature or signed.get("range") not in (
            None,
            self.headers["Range"],
        ):
            self.server.count("403")
            return self.reply(403, {})
        body = path.read_bytes()[first : last + 1]
        sent = len(body)
        if self.server.count("request") in (1, 4):
            self.server.count("drop")
            sent //= 3
        self.server.count("bytes", sent)
        self.reply(206, {"Content-Range": f"bytes {first}-{last}/{path.stat().st_size}"}, body, sent)


@contextmanager
def running(server: Server) -> Iterator[Server]:
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def mock_hub(root: Path) -> Iterator[Server]:
    with running(Server(root, None)) as store, running(Server(root, store)) as hub:
        yield hub
