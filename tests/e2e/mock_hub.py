"""A loopback Hub that serves folders as gated data sets, as awkwardly as the real one can."""

import hashlib
import json
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

TOKEN = "hf_dummy"
PAGE_ENTRIES = 4


class Server(ThreadingHTTPServer):
    """The Hub itself, or the store that it redirects downloads to. `root` holds OWNER/NAME folders."""

    def __init__(self, root: Path, store: "Server | None") -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.store = root, store
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commit = "a" * 40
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
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        names = [unquote(name) for name in url.path.split("/")[1:]]
        if self.server.store is None:
            self.download(self.server.root.joinpath(*names))
        elif self.server.count("request") in (2, 9):
            self.server.count("429")
            self.reply(429, {"RateLimit": '"api";r=0;t=0'})
        elif names[0] == "api":
            self.list_files(
                self.server.root.joinpath(*names[2:4]),
                names[6:],
                int(parse_qs(url.query).get("cursor", "0")[0]),
            )
        elif self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply(401, {"X-Error-Code": "GatedRepo"})
        else:
            location = f"{self.server.store.url}/{quote('/'.join(names[1:3] + names[5:]))}"
            self.reply(302, {"Location": location, "X-Repo-Commit": self.server.commit})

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

    def download(self, path: Path) -> None:
        if "Authorization" in self.headers:
            self.server.count("token")
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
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
