"""A mock of the Hugging Face hub on the loopback, which serves a folder as one data set.

It follows the hub's docs: a listing comes in pages, a file's URL redirects to a CDN, a gated set is listed
but not sent, and each kind of request has a quota in fixed windows.
"""

import hashlib
import json
import math
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from ._server import Handler, serving

REPO = "lab/photos"
GATED = (
    f"Access to dataset {REPO} is restricted. You must have access to it and be authenticated to access it."
)


class Quota:
    """The limits without a login. `asked` counts the requests of each kind, and `refused` those over it."""

    def __init__(self, seconds: float = 300, api: int = 500, resolvers: int = 3000) -> None:
        self.seconds, self.limits = seconds, {"api": api, "resolvers": resolvers}
        self.asked: Counter[str] = Counter()
        self.refused = 0
        self._used: Counter[tuple[str, float]] = Counter()
        self._lock, self._began = threading.Lock(), 0.0

    def refusal(self, kind: str) -> dict[str, str]:
        """The headers of a 429, or nothing if this request is within the quota."""
        with self._lock:
            self._began = self._began or time.monotonic()
            window, passed = divmod(time.monotonic() - self._began, self.seconds)
            self.asked[kind] += 1
            self._used[kind, window] += 1
            if self._used[kind, window] <= self.limits[kind]:
                return {}
            self.refused += 1
        return {
            "RateLimit": f'"{kind}";r=0;t={math.ceil(self.seconds - passed)}',
            "RateLimit-Policy": f'"fixed window";"{kind}";q={self.limits[kind]};w={math.ceil(self.seconds)}',
        }


class Hub(Handler):
    """`server.access` is "public", or "gated" or "private" for all who lack `server.token`."""

    def respond(self, path: Path) -> None:
        server, root, url = self.server, Path(self.directory), urlsplit(self.path)
        route, query = unquote(url.path), dict(parse_qsl(url.query))
        is_file = "/resolve/main/" in route
        is_known = self.headers.get("Authorization") == f"Bearer {server.token}"
        path = root / route.partition("/resolve/main" if is_file else "/tree/main")[2].lstrip("/")
        if refusal := server.quota.refusal("resolvers" if is_file else "api"):
            self.begin(429, 0, refusal)
        elif f"/datasets/{REPO}/" not in f"{route}/" or (server.access == "private" and not is_known):
            self.begin(401, 0, {"X-Error-Code": "RepoNotFound"})
        elif is_file and server.access == "gated" and not is_known:
            self.begin(401, 0, {"X-Error-Code": "GatedRepo", "X-Error-Message": GATED})
        elif not (path.is_file() if is_file else path.is_dir()):
            self.begin(404, 0, {"X-Error-Code": "EntryNotFound"})
        elif is_file:
            entry, signed = _entry(root, path), self.headers.get("Range", "all")
            address = f"{server.cdn.url}/{quote(entry['path'])}?{urlencode({'Signature': signed})}"
            linked = {"X-Linked-Etag": f'"{entry["lfs"]["oid"]}"', "X-Linked-Size": str(entry["size"])}
            self.begin(302, 0, {"Location": address, "X-Repo-Commit": "a" * 40, **linked})
        elif "/tree/main" in route:
            paths = sorted(path.glob("**/*" if query.get("recursive", "").lower() == "true" else "*"))
            first = int(query.get("cursor", 0))
            end = first + min(server.page, 50 if query.get("expand", "").lower() == "true" else server.page)
            link = (
                f'<http://{self.headers["Host"]}{url.path}?{urlencode(query | {"cursor": end})}>; rel="next"'
            )
            self._send(
                [_entry(root, each) for each in paths[first:end]], {"Link": link} if paths[end:] else {}
            )
        else:
            self._send({"id": REPO, "sha": "a" * 40}, {})

    def _send(self, value: object, headers: dict[str, str]) -> None:
        self.begin(200, len(body := json.dumps(value).encode()), headers)
        self.wfile.write(body)


class Cdn(Handler):
    """An address that was asked for with a range is signed for that range alone."""

    def respond(self, path: Path) -> None:
        if dict(parse_qsl(urlsplit(self.path).query)).get("Signature") in ("all", self.headers.get("Range")):
            return super().respond(path)
        self.begin(403, 0, {})


def _entry(root: Path, path: Path) -> dict[str, Any]:
    entry = {"type": "directory", "path": str(path.relative_to(root)), "size": 0, "oid": "b" * 40}
    if not path.is_file():
        return entry
    size, sha256 = path.stat().st_size, _sha256(path, path.stat().st_ctime_ns)
    lfs = {"oid": sha256, "size": size, "pointerSize": 130}
    return entry | {"type": "file", "size": size, "oid": sha256[::-1][:40], "lfs": lfs}


@cache
def _sha256(path: Path, _changed: int) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@contextmanager
def serving_hub(folder: Path, hub: type[Hub] = Hub, cdn: type[Cdn] = Cdn) -> Iterator[Any]:
    """Gives the server, whose `url` is the value for HF_ENDPOINT."""
    with serving(folder, handler=hub) as server, serving(folder, handler=cdn) as server.cdn:
        server.quota, server.access, server.token, server.page = Quota(), "public", "", 1000
        yield server
