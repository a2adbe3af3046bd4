"""Servers on 127.0.0.1 that hold a folder's files: HTTP with faults on demand, a mock of the hub, and S3.

Each has `url`, the folder's, and `publish()`, to be called after the folder has changed.
"""

import logging
import socket
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks import _hub, _server

TOKEN = "hf_dummytoken"


class Request(NamedTuple):
    method: str
    name: str
    range: str | None


class Faulty(_server.Handler):
    """`server.fault(request)` gives None, a status, or one of the words below."""

    def respond(self, path):
        request = Request(self.command, path.name, self.headers.get("Range"))
        self.server.requests.append(request)
        self.fault = self.server.fault(request) or (None if self.server.admits(self) else 403)
        if isinstance(self.fault, int):
            return self.begin(self.fault, 0, {"Retry-After": "0"})
        if self.fault == "login":
            self.begin(200, 7, {"Content-Type": "text/html"})
            return self.wfile.write(b"Log in." * (self.command == "GET"))
        if self.fault == "silent":
            self.server.ended.wait(60)
        if self.fault in ("dropped", "silent"):
            return self.hang_up()
        if self.fault == "no ranges":
            del self.headers["Range"]
        self.answer(path)

    answer = _server.Handler.respond

    def begin(self, status, length, headers):
        length -= length // 2 if self.fault == "short" and self.command == "GET" else 0
        if self.fault == "no version":
            headers.pop("ETag", None)
        super().begin(
            status, length, headers | ({"ETag": '"other"'} if self.fault == "other version" else {})
        )

    def send_part(self, path, start, end):
        is_half = self.fault in ("cut", "short", "stalled")
        self.server.sent += [(path.name, end - start)] * (end > 1)  # One byte shows that a login works.
        while self.fault == "dripping" and start < end and not self.server.ended.wait(0.05):
            super().send_part(path, start, start := start + 1)
        super().send_part(path, start, end - (end - start) // 2 if is_half else end)
        if self.fault == "cut":
            self.server.ended.wait(0.05)  # A client drops what it has not read when the cut comes.
        if self.fault == "stalled":
            self.server.ended.wait(60)
        if self.fault in ("cut", "stalled"):
            self.hang_up()

    def hang_up(self):
        self.close_connection = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)  # a forked worker may hold the socket too


class FaultyHub(Faulty, _hub.Hub):
    """Its API has the faults. Those of a file come from its CDN."""

    answer = _hub.Hub.respond

    def respond(self, path):
        self.fault = None
        (self.answer if "/resolve/" in self.path else super().respond)(path)


class FaultyCdn(Faulty, _hub.Cdn):
    answer = _hub.Cdn.respond


@contextmanager
def _watched(*servers):
    first, shared = servers[0], {"requests": [], "sent": [], "ended": threading.Event()}
    for server in servers:
        vars(server).update(shared, admits=lambda _: True, fault=lambda request: first.fault(request))
    first.fault, first.publish = lambda _: None, lambda: None
    try:
        yield first
    finally:
        first.ended.set()


@contextmanager
def http(folder, _monkeypatch):
    with _server.serving(folder, handler=Faulty) as server, _watched(server):
        yield server


@contextmanager
def hub(folder, monkeypatch):
    """A private data set. A listing has two entries on a page, and the CDN refuses to be shown a token."""
    from huggingface_hub import constants

    with _hub.serving_hub(folder, FaultyHub, FaultyCdn) as server, _watched(server, server.cdn):
        server.cdn.admits = lambda request: "Authorization" not in request.headers
        settings = {"HF_TOKEN": TOKEN, "HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0"}
        for name, value in (settings | {"HF_HUB_DISABLE_TELEMETRY": "1"}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        server.endpoint, server.url = server.url, f"hf://datasets/{_hub.REPO}"
        server.access, server.token, server.page = "private", TOKEN, 2
        yield server


@contextmanager
def s3(folder, monkeypatch):
    """moto's server. A listing has two entries on a page."""
    import boto3
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    application = DomainDispatcherApplication(lambda _: create_backend_app("s3"))

    def watched(environment, begin):
        name = environment["PATH_INFO"].rpartition("/")[2]
        request = Request(environment["REQUEST_METHOD"], name, environment.get("HTTP_RANGE"))
        server.requests.append(request)
        if (status := server.fault(request)) == "other version":  # as from a replica that is behind
            environment["PATH_INFO"] = environment["RAW_URI"] = environment["REQUEST_URI"] = "/bucket/000.tar"
        elif status:
            begin(f"{status} Fault", [("Content-Length", "0")])
            return []
        body = b"".join(application(environment, begin))
        server.sent += [(name, len(body))] * (request.method == "GET" and "." in name and len(body) > 1)
        return [body]

    def publish():
        bucket.objects.all().delete()
        for path in filter(Path.is_file, folder.rglob("*")):
            bucket.put_object(Key=str(path.relative_to(folder)), Body=path.read_bytes())

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, watched, threaded=True)
    server.url, server.publish = "s3://bucket", publish
    server.requests, server.sent, server.fault = [], [], lambda _: None
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",
        "MOTO_S3_DEFAULT_MAX_KEYS": "2",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    bucket = boto3.Session().resource("s3").create_bucket(Bucket="bucket")
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
