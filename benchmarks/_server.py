"""An HTTP server on the loopback that serves a folder as a bucket does: late, with versions, and in parts."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any


class Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Any

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        time.sleep(self.server.delay)
        self.respond(Path(self.translate_path(self.path)))

    do_HEAD = do_GET

    def respond(self, path: Path) -> None:
        if not path.is_file():
            return super().do_GET() if self.command == "GET" else super().do_HEAD()
        stat = path.stat()
        start, end, headers = 0, stat.st_size, {"ETag": f'"{stat.st_mtime_ns}"'}
        if part := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, end = int(part[1]), min(end, int(part[2] or end) + 1)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{stat.st_size}"
        self.begin(206 if part else 200, end - start, headers)
        if self.command == "GET":
            self.send_part(path, start, end)

    def begin(self, status: int, length: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(length)}).items():
            self.send_header(name, value)
        self.end_headers()

    def send_part(self, path: Path, start: int, end: int) -> None:
        with path.open("rb") as file:
            self.connection.sendfile(file, start, end - start or None)

    def log_message(self, *_: object) -> None:
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128  # with the default of 5, some of a reader's connections wait a second


@contextmanager
def serving(folder: Path, delay: float = 0, handler: type[Handler] = Handler, port: int = 0) -> Iterator[Any]:
    """Gives the server, whose `url` is the folder's. Each request waits `delay` seconds."""
    server: Any = _Server(("127.0.0.1", port), partial(handler, directory=str(folder)))
    server.delay, server.url = delay, f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()
