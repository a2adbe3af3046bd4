"""--data-path as a URL, against servers on 127.0.0.1. The reference is the cache of a local copy."""

import base64
import gzip
import json
import os
import shutil
import signal
import sys
import tempfile
import time
import tracemalloc
import zipfile
from collections import Counter
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from benchmarks._hub import GATED, Quota
from common import atomic
from common.messages import without_secrets
from common.sources import remote, rows, zips
from common.sources import servers as client
from datasets import ShardDataset
from tests import servers
from tests.shard_runs import caption, picture
from tests.support import (
    TORCHRUN,
    finish,
    put,
    put_lines,
    put_tar,
    run,
    tar_members,
    visible_files,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("no_workers")

KINDS = ["http", "hub", "s3"]


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Serves the folder `data`. Retries do not wait."""
    monkeypatch.setattr(client, "_FIRST_WAIT", 0)
    monkeypatch.setenv("no_proxy", "*")
    with ExitStack() as running:

        def start(kind="http"):
            server = running.enter_context(getattr(servers, kind)(tmp_path / "data", monkeypatch))
            server.publish()
            return server

        yield start
        remote.begin([])


def members(numbers):
    pairs = ({f"{n:03d}.png": picture(n, 80, 80), f"{n:03d}.txt": caption(n).encode()} for n in numbers)
    return {name: data for pair in pairs for name, data in pair.items()}


def put_zip(path, numbers):
    with zipfile.ZipFile(put(path, b""), "w") as file:
        for name, data in sorted(members(numbers).items(), key=lambda pair: pair[0][::-1]):
            file.writestr(name, data)


def put_parquet(path, numbers):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = [{"image": {"bytes": picture(n, 80, 80), "path": f"{n}.png"}, "text": caption(n)} for n in numbers]
    pq.write_table(pa.Table.from_pylist(rows), put(path, b""), row_group_size=3)


def put_any(path, numbers):
    if path.suffix in (".zip", ".parquet"):
        return (put_zip if path.suffix == ".zip" else put_parquet)(path, numbers)
    put_tar(path, members(numbers))
    if path.suffix == ".tgz":
        path.write_bytes(gzip.compress(path.read_bytes()))


def contents(cache):
    """Without the fields of a sample table that say where the images lie."""

    def content(path):
        if not path.name.endswith(".table.npy"):
            return path.read_bytes()
        table = np.load(path)
        return table[[name for name in table.dtype.names if name not in ("file", "glimpse")]].tolist()

    return {name: content(Path(cache, name)) for name in visible_files(Path(cache))}


def indexed(cache):
    return [shard["name"] for shard in json.loads(Path(cache, "index.json").read_text())["shards"]]


def fetches(server):
    """How often each file was sent since the last call."""
    counts = Counter(name for name, _ in server.sent)
    server.sent.clear()
    return counts


def first_times(count, fault, name):
    """A fault for the first downloads of a file."""
    left = [fault] * count
    return lambda request: left.pop() if left and request[:2] == ("GET", name) else None


# The same shards


@pytest.mark.exhaustive(but=["http-tgz", "http-zip", "hub-parquet"])
@pytest.mark.parametrize(
    ("kind", "ending"),
    [("http", "tgz"), ("http", "zip"), ("hub", "tar"), ("hub", "parquet"), ("s3", "parquet")],
)
def test_both_scripts_make_the_files_of_a_local_copy(shards, serve, monkeypatch, kind, ending):
    monkeypatch.setattr(client, "_BLOCK_BYTES", 10_000)
    monkeypatch.setattr(remote, "_PIECE_BYTES", 30_000)
    monkeypatch.setattr(remote, "_GAP_BYTES", 0)
    for number, name in enumerate(["a/0", "a/my 1", "a/2", "b/0", "a/.hidden"]):
        put_any(shards.folder / f"data/{name}.{ending}", range(5 * number, 5 * number + 5 - number))
    server = serve(kind)
    for script, flags in (
        (shards.latents, {"num_workers": 2}),
        (shards.text if ending == "tar" else shards.captions, {}),
    ):
        script(f"data/**/*.{ending}", "local", **flags)
        script(f"{server.url}/**/*.{ending}", "remote", **flags)
        assert contents("remote") == contents("local") and len(indexed("remote")) >= 4
        assert "0 missing, 0 stale" in script(f"{server.url}/**/*.{ending}", "remote", "--check")
        for cache in ("local", "remote"):
            shutil.rmtree(cache)


def test_a_cache_on_a_server_passes_on_its_index(shards, serve):
    shards.photos(range(4))
    shards.latents("photos", "data")
    server = serve()
    shards.text("data", "local")
    shards.text(f"{server.url}/*.tar", "remote")
    assert contents("remote") == contents("local") and b"scaling_factor" in contents("remote")["index.json"]

    server.fault = lambda request: 503 if request.name == "index.json" else None
    assert "index.json: it cannot be fetched" in shards.text(f"{server.url}/*.tar", "without", status=1)
    assert not Path("without").exists()
    server.fault = lambda request: 400 if request.name.endswith(".json") else None
    assert shards.text(f"{server.url}/*.tar", "without").count("their scale and models are lost") == 1


def test_a_zips_own_table_is_read_from_a_server(shards, serve):
    with zipfile.ZipFile(put(shards.folder / "data/a.zip", b""), "w") as file:
        file.writestr(
            "metadata.csv",
            "file_name,text,label\n" + "".join(f"{n}.png,{caption(n)},{n}\n" for n in range(4)),
        )
        for number in range(4):
            file.writestr(f"{number}.png", picture(number))
    url = f"{serve().url}/a.zip"
    shards.latents(url), shards.text(url), shards.latents("data/a.zip", "local")
    assert contents("latents") == contents("local") and "2 skipped" in shards.latents(url)
    found = [(item["txt"], int(item["label"])) for item in ShardDataset(["latents", "text"])]
    assert found == [(caption(number), number) for number in range(4)]


def test_rows_that_name_files_give_captions_but_no_images(shards, serve):
    shards.parquet("data/t.parquet", [{"file_name": f"x/{n}.png", "text": caption(n)} for n in range(2)])
    url = f"{serve().url}/t.parquet"
    shards.captions("data/t.parquet", "local")
    shards.captions(url, "remote")
    assert contents("remote") == contents("local")
    assert "x/0.png, is not inside the table; download" in shards.latents(url, status=1)


# What is fetched


@pytest.mark.exhaustive(but=["http", "hub"])
@pytest.mark.parametrize("kind", KINDS)
def test_only_what_is_new_or_changed_is_fetched(toy, serve, kind):
    toy.fill(12, "shards")
    put_tar(toy.data / "009.tar", members([9]) | {"010.png": b"no image"})
    server = serve(kind)
    flags = {"data_path": f"{server.url}/{{000..009..3}}.tar", "allow_failures": 1, "num_workers": 1}
    assert "4 shards: 4 to do" in toy.run("--dry-run", **flags)
    assert fetches(server) == {"000.tar": 1}
    toy.run(**flags)
    assert fetches(server) == dict.fromkeys(visible_files(toy.data), 1)

    assert "0 done, 4 skipped, 1 failed" in toy.run(**flags)
    assert "1 missing, 0 stale" in toy.run("--check", status=1, **flags)
    assert not fetches(server)

    put_tar(toy.data / "003.tar", dict(reversed(tar_members(toy.data / "003.tar").items())))  # same size
    put_tar(toy.data / "009.tar", {"009.png": picture(9, 8, 8)})
    server.publish()
    assert "stale: 003.tar: the input has changed" in toy.run("--check", status=1, **flags)
    assert "2 done, 2 skipped" in toy.run(**flags)
    assert fetches(server) == dict.fromkeys(visible_files(toy.data), 1)  # The other two are compared.
    toy.run("--check", **flags)
    toy.assert_right()


@pytest.mark.parametrize("ending", ["parquet", "zip"])
def test_a_shard_fetches_its_own_part_of_a_file(shards, serve, monkeypatch, ending):
    monkeypatch.setattr(remote, "_GAP_BYTES", 0)
    put_any(path := shards.folder / f"data/all.{ending}", range(45))
    server, size = serve(), path.stat().st_size

    def share_fetched(script, *arguments, **flags):
        server.sent.clear()
        script(f"{server.url}/{path.name}", script.__name__, *arguments, **flags)
        return sum(count for _, count in server.sent) / size

    assert 1 / 3 < share_fetched(shards.latents, shard="0/3") < 0.5
    assert 0.8 < share_fetched(shards.latents) < 1  # the other two thirds, and three shards to compare
    assert share_fetched(shards.latents) < 0.1 and share_fetched(shards.latents, "--check") < 0.1
    assert share_fetched(shards.captions) < 0.25


def test_each_tar_is_listed_and_fetched_by_one_rank(toy, serve):
    server = toy.fill(15, "shards") and serve()
    launcher = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    finish(toy.start(data_path=f"{server.url}/*.tar", launcher=launcher))
    asked = Counter(name for method, name, _ in server.requests if method == "HEAD" and "tar" in name)
    assert fetches(server) == asked == dict.fromkeys(visible_files(toy.data), 1)
    toy.assert_right()


@pytest.mark.exhaustive(but=["parquet"])
@pytest.mark.parametrize("ending", ["tar", "parquet", "zip"])
def test_the_hub_is_listed_once_for_all_folders_and_ranks(toy, serve, ending):
    for number in range(6):
        put_any(toy.data / f"part{number}/{number}.{ending}", [number])
    server, toy.layout = serve("hub"), "shards"
    server.page, server.fault = 5, lambda request: 403 * (request.name == f"1.{ending}")
    url = f"{server.url}/part{{0..5}}/*.{ending}"
    printed = "".join(finish(rank, 1) for rank in toy.start_srun(3, data_path=url, num_workers=1))
    assert "5 done, 0 skipped, 1 failed" in printed and printed.count("Error") == 0
    assert server.quota.asked["api"] == 1 + 3  # the repository, and the pages for twelve entries
    assert server.quota.asked["resolvers"] <= 2 * 6  # once in rank 0, and once in its reader
    server.fault = lambda _: None
    assert "1 done, 5 skipped" in toy.run(data_path=url)
    toy.run("--check", data_path=f"{toy.data}/*/*.{ending}")


@pytest.mark.exhaustive
def test_only_rank_0_inspects_and_says_why_it_stops(toy, serve):
    server = toy.fill(3, "shards") and serve("hub")
    ranks = toy.start_srun(2, data_path=f"{server.url}/*.zip")
    assert [finish(rank, 2).count("No file matches") for rank in ranks] == [1, 0]
    ranks = toy.start_srun(2, "--dry-run", data_path=f"{server.url}/*.tar")
    assert [finish(rank).count("1 to do") for rank in ranks] == [1, 0] and server.quota.asked["api"] == 4


def test_the_parts_of_a_file_need_no_quota_even_if_their_address_expires(shards, serve, monkeypatch):
    monkeypatch.setattr(remote, "_GAP_BYTES", 0)
    put_any(shards.folder / "data/all.zip", range(20))
    server = serve("hub")
    shards.captions(f"{server.url}/all.zip", "first")
    assert server.quota.asked["resolvers"] == 1 and len(server.sent) > 8
    server.fault = lambda request: 403 * (request.name == "all.zip" and len(server.requests) == 7)
    server.requests.clear()
    shards.captions(f"{server.url}/all.zip", "second")
    assert server.quota.asked["resolvers"] >= 3 and contents("first") == contents("second")


def test_large_members_wait_on_the_disk(toy, serve, monkeypatch):
    left, sweep = [], atomic.sweep
    monkeypatch.setattr(
        atomic, "sweep", lambda *given: (left.extend(toy.record.glob("*.tmp")), sweep(*given))
    )
    large = {f"{n:03d}.bin": np.random.default_rng(n).bytes(4 << 20) for n in range(30)}
    put_tar(toy.data / "0.tar", dict(sorted((members(range(30)) | large | {"007.png": b"no"}).items())))
    server, toy.layout = serve(), "shards"
    toy.run("--dry-run", data_path=f"{server.url}/0.tar")  # Its imports must not count.
    tracemalloc.start()
    try:
        toy.run(data_path=f"{server.url}/0.tar", allow_failures=1)
        assert tracemalloc.get_traced_memory()[1] < 70 << 20  # of 120 MiB
    finally:
        tracemalloc.stop()
    stored = {name: data for name, data in tar_members(toy.output / "0.tar").items() if ".bin" in name}
    assert large.pop("007.bin") and stored == large and len(left) <= 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_few_tars_are_fetched_ahead_and_a_kill_leaves_none(toy, serve, tmp_path):
    server, temporary = toy.fill(120, "shards") and serve(), tmp_path / "tmp"
    temporary.mkdir()
    flags = {"data_path": f"{server.url}/*.tar", "num_workers": 4}
    process = toy.start_held(after=45, env={"TMPDIR": str(temporary)}, **flags)
    wait_until(lambda: len(server.sent) >= 15 + 4)

    family = [process, *psutil.Process(process.pid).children()]
    opened = [path for each in family for path in Path(f"/proc/{each.pid}/fd").iterdir()]
    copies = {path.stat().st_ino for path in opened if path.exists() and str(temporary) in os.readlink(path)}
    assert 1 < len(copies) <= 5 and len(server.sent) < 40
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    assert not visible_files(temporary)
    toy.run(**flags)
    toy.assert_right()


def test_a_cache_of_a_local_copy_goes_on_from_the_server(toy, serve, tmp_path):
    toy.fill(9, "shards")
    shutil.copytree(toy.data, copy := tmp_path / "copy")
    toy.run(data_path=f"{copy}/*.tar")
    shutil.rmtree(copy)
    server = serve()
    toy.run(data_path=f"{server.url}/*.tar")
    assert not toy.decoded() and len(indexed(toy.output)) == 3
    server.sent.clear()
    toy.run("--check", data_path=f"{server.url}/*.tar")
    assert not fetches(server)


def test_the_data_set_is_the_same_from_any_folder_and_another_is_refused(toy, serve, monkeypatch):
    server = toy.fill(6, "shards") and serve()
    put_tar(toy.data / "other/000.tar", members([7]))
    toy.run(data_path=f"{server.url}/*.tar")
    assert "would replace it" in toy.run(data_path=f"{server.url}/other/*.tar", status=2)
    (toy.data / "003.tar").unlink()
    monkeypatch.chdir(toy.weights.parent)
    assert "stale: 003.tar: a trainer would read" in toy.run(
        "--check", data_path=f"{server.url}/*.tar", status=1
    )


def test_data_that_moves_on_its_server_is_the_same_data_set(toy, serve):
    server, toy.layout = serve(), "shards"
    for number in range(2):
        put_tar(toy.data / f"old/{number}.tar", members([number]))
    toy.run(data_path=f"{server.url}/old/*.tar")
    (toy.data / "old").rename(toy.data / "new")
    assert "0 done, 2 skipped" in toy.run(data_path=f"{server.url}/new/*.tar")
    put_tar(toy.data / "new/1.tar", members([7]))
    assert "1 done, 1 skipped" in toy.run(data_path=f"{server.url}/new/*.tar")


def test_a_fetch_that_fails_once_after_the_versions_have_changed_costs_no_encoding(toy, serve):
    server = toy.fill(6, "shards") and serve()
    flags = {"data_path": f"{server.url}/{{000,003}}.tar"}
    toy.run(**flags)
    toy.fill(6, "shards")
    server.fault = lambda request: 403 if request.method == "GET" and not request.range else None
    assert "0 done, 0 skipped, 2 failed" in toy.run(status=1, **flags)
    server.fault = lambda _: None
    assert "0 encoded, 6 reused" in toy.run(**flags) and not list(toy.output.glob("*.stale"))


# Servers that misbehave


@pytest.mark.parametrize(
    ("ending", "fault"),
    [
        *(("tar", fault) for fault in ("dropped", "cut", "short", "stalled", 500, 429)),
        *(("parquet", fault) for fault in ("short", "silent")),
        *(("zip", fault) for fault in ("cut", 503)),
    ],
)
def test_a_fault_is_retried_and_then_fails_only_its_file(toy, serve, monkeypatch, ending, fault):
    monkeypatch.setattr(client, "_SLOW_SECONDS", 0.1 if fault in ("silent", "stalled") else 30)
    toy.layout = "shards"
    for number in range(2):
        put_any(toy.data / f"{number}.{ending}", [2 * number, 2 * number + 1])
    server, name = serve(), f"1.{ending}"
    flags = {"data_path": f"{server.url}/{{0,1}}.{ending}"}

    server.fault = first_times(100, fault, name)
    printed = toy.run(status=1, **flags)
    assert (
        f"{server.url}/{name}: it cannot be fetched" in printed and "1 done, 0 skipped, 1 failed" in printed
    )
    assert sum(request[:2] == ("GET", name) for request in server.requests) <= 15  # aiohttp tries twice
    server.fault = first_times(2, fault, name)
    assert "1 done, 1 skipped, 0 failed" in toy.run(**flags)
    toy.run("--check", data_path=f"{toy.data}/*.{ending}")


@pytest.mark.parametrize("kind", ["hub", "s3"])
def test_the_libraries_errors_are_retried_too(toy, serve, monkeypatch, kind):
    server = toy.fill(6, "shards") and serve(kind)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    server.fault = first_times(100, 500, "003.tar")
    assert "003.tar: it cannot be fetched" in toy.run(data_path=f"{server.url}/*.tar", status=1)
    server.fault = first_times(2, 500, "003.tar")
    toy.run(data_path=f"{server.url}/*.tar")
    toy.assert_right()


@pytest.mark.parametrize(
    ("pattern", "fault"),
    [
        ("*.parquet", 503),
        ("{0,1}.parquet", 404),
        ("{0,1}.zip", 403),
        ("*.zip", "dropped"),
        ("*.tar", 403),
        ("{0,1}.parquet", "login"),
    ],
)
def test_no_failure_makes_finished_shards_strays(shards, serve, pattern, fault):
    for number in range(2):
        put_any(shards.folder / f"data/{number}{Path(pattern).suffix}", range(6 * number, 6 * number + 6))
    server = serve()
    url = f"{server.url}/{pattern}"
    shards.latents(url)
    before = contents("latents")
    faults = [
        (lambda _: fault, 2 if fault in (404, "login") else 1),
        (lambda request: request.name.startswith("1.") and fault, 1),
        (
            lambda request: request.name.startswith("1.") and request.method == "GET" and fault,
            int("tar" not in url),
        ),
    ]
    for server.fault, status in faults:
        rows.opened.cache_clear()  # as in a new process
        zips._opened.cache_clear()
        printed = "".join(
            shards.latents(url, "latents", mode, status=status) for mode in ("--repair", "--check")
        )
        assert contents("latents") == before and "data set" not in printed


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_its_server_no_longer_lists_is_a_stray(toy, serve, kind):
    server = toy.fill(9, "shards") and serve(kind)
    flags = {"data_path": f"{server.url}/*.tar"}
    toy.run(**flags)
    (toy.data / "006.tar").unlink()
    server.publish()
    assert "006.tar" in toy.run(status=2, **flags) and len(indexed(toy.output)) == 3
    assert "set aside as *.stale: 1 (006.tar)" in toy.run("--repair", **flags)
    toy.run("--check", **flags)
    toy.assert_right()


def test_a_folder_that_cannot_be_listed_stops_the_run(toy, serve):
    for folder in "ab":
        put_tar(toy.data / f"{folder}/0.tar", members([1]))
    server, toy.layout = serve(), "shards"
    server.fault = lambda request: "dropped" if request.name == "b" else None
    assert f"{server.url}/b/: it cannot be fetched" in toy.run(data_path=f"{server.url}/*/*.tar", status=1)
    assert not toy.output.exists()


def test_a_server_that_is_down_is_not_asked_about_every_file(toy, serve):
    server = toy.fill(3, "shards") and serve()
    server.fault, server.delay = lambda _: 503, 0.01
    assert "the server answers 503" in toy.run(data_path=f"{server.url}/{{0..999}}.tar", status=1)
    assert len({request.name for request in server.requests}) < 32 + 16  # some are asked at once


def test_a_run_gives_up_on_a_server_that_has_died(toy, serve, monkeypatch):
    monkeypatch.setattr(client, "_MOST_FAILED", 16)
    server = toy.fill(90, "shards") and serve()
    server.fault = lambda request: 503 if server.sent and request.method == "GET" else None
    assert "1 done, 0 skipped, 29 failed" in toy.run(data_path=f"{server.url}/*.tar", num_workers=0, status=1)
    assert 16 <= len({name for method, name, _ in server.requests if method == "GET" and "tar" in name}) < 20


def test_a_signed_url_is_sent_as_it_is_spelled(toy, serve):
    server, query = toy.fill(6, "shards") and serve(), "?Signature=a%2Fb%7E%27%3A"
    server.admits = lambda request: request.path.endswith((query + "0", query + "3"))
    first, second = (f"{server.url}/00{number}.tar{query}{number}" for number in (0, 3))
    assert "Signature" not in toy.run(data_path=f"{{{first},{second}}}")
    toy.assert_right()


def test_a_hub_that_never_lists_does_not_hang_the_run(toy, serve, monkeypatch):
    monkeypatch.setattr(remote, "_LISTING_SECONDS", 0.5)
    monkeypatch.setattr(client, "_MOST_SECONDS", 0.4)
    server = toy.fill(3, "shards") and serve("hub")
    server.fault = lambda request: request.name == "main" and server.ended.wait(60) and 404
    assert "the server is silent" in toy.run(data_path=f"{server.url}/*.tar", status=1)


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_changes_during_the_run_fails(toy, serve, kind):
    server = toy.fill(6, "shards") and serve(kind)

    def replace(request):
        if request[:2] == ("GET", "000.tar"):
            server.fault = lambda _: None
            put_tar(toy.data / "003.tar", dict(reversed(tar_members(toy.data / "003.tar").items())))
            server.publish()

    server.fault = replace
    assert "003.tar: it changed on the server" in toy.run(data_path=f"{server.url}/*.tar", status=1)
    assert indexed(toy.output) == ["000.tar"]


def test_servers_without_ranges_or_versions(toy, serve):
    server = toy.fill(3, "shards") and serve()
    server.fault, flags = lambda _: "no version", {"data_path": f"{server.url}/000.tar"}
    assert "each run fetches the finished inputs" in toy.run(**flags) and "1 skipped" in toy.run(**flags)
    put_tar(toy.data / "000.tar", dict(reversed(tar_members(toy.data / "000.tar").items())))  # same size
    assert "the input has changed" in toy.run("--check", status=1, **flags) and "1 done" in toy.run(**flags)
    server.fault = lambda _: "no ranges"
    toy.run("--overwrite", data_path=f"{server.url}/000.tar")
    toy.assert_right()
    put_parquet(toy.data / "t.parquet", range(9))
    assert "cannot send parts of a file" in toy.run(
        data_path=f"{server.url}/t.parquet", output=toy.folder / "other", status=1
    )


@pytest.mark.parametrize("name", ["000.tar", "unsorted.tgz"])
def test_a_full_temporary_disk_is_named(toy, serve, monkeypatch, name):
    put_tar(toy.data / "unsorted", dict(sorted(members(range(2)).items(), key=lambda pair: pair[0][-3:])))
    put(toy.data / "unsorted.tgz", gzip.compress((toy.data / "unsorted").read_bytes()))
    toy.fill(3, "shards")
    place = toy.data if name.endswith("tgz") else serve().url
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: open("/dev/full", "wb", 0))  # noqa: SIM115
    assert f"fit in {tempfile.gettempdir()}; set TMPDIR" in toy.run(data_path=f"{place}/{name}", status=1)


@pytest.mark.parametrize("kind", ["http", "s3"])
def test_bytes_of_another_version_than_the_listed_one_are_not_stored(toy, serve, kind):
    server = toy.fill(6, "shards") and serve(kind)
    server.fault = lambda request: request[:2] == ("GET", "003.tar") and "other version"
    assert "003.tar: it changed on the server" in toy.run(data_path=f"{server.url}/*.tar", status=1)
    assert indexed(toy.output) == ["000.tar"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_changes_between_two_answers_fails(toy, serve, monkeypatch, kind):
    monkeypatch.setattr(remote, "_PIECE_BYTES", 1 << 30)
    monkeypatch.setattr(client, "_BLOCK_BYTES", 6000)
    server = toy.fill(6, "shards") and serve(kind)

    def replace_midway(request):
        if request[:2] != ("GET", "003.tar"):
            return None
        if request.range and not request.range.startswith("bytes=0-"):
            put_tar(toy.data / "003.tar", dict(reversed(tar_members(toy.data / "003.tar").items())))
            server.publish()
        return kind == "http" and ("no version" if request.range else "cut")

    server.fault = replace_midway
    assert "003.tar: it changed on the server" in toy.run(data_path=f"{server.url}/*.tar", status=1)
    assert indexed(toy.output) == ["000.tar"]


def test_a_tar_from_the_hub_must_have_its_listed_hash(toy, serve, monkeypatch):
    server = toy.fill(6, "shards") and serve("hub")
    monkeypatch.setattr(
        server.cdn.RequestHandlerClass.func, "translate_path", lambda *_: toy.data / "000.tar"
    )
    printed = toy.run(data_path=f"{server.url}/*.tar", status=1)
    assert "003.tar: its content does not have the SHA-256" in printed and indexed(toy.output) == ["000.tar"]


def test_a_mirror_of_the_hub_without_ranges_is_named(toy, serve):
    server = toy.fill(3, "shards") and serve("hub")
    server.fault = lambda request: request.name == "000.tar" and "no ranges"
    assert "cannot send parts of a file" in toy.run(data_path=f"{server.url}/*.tar", status=1)
    assert len(server.sent) == 1


def test_a_flat_pattern_lists_no_other_folder_of_the_hub_but_finds_a_caches_record(shards, serve):
    shards.photos(range(4))
    shards.latents("photos", "data")
    shutil.copytree("photos", "data/photos")
    url = f"{serve('hub').url}/*.tar"
    shards.text(url)
    assert not any("photos/photos" in name for name in remote.listing)
    Path("data/index.json").unlink()
    assert "whose index.json is missing" in shards.text(url, status=2)


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_tar_that_is_cut_goes_on_where_it_ended(toy, serve, monkeypatch, has_ranges):
    monkeypatch.setattr(client, "_LEAST_BYTES", 100)
    server, size = toy.fill(3, "shards") and serve(), (toy.data / "000.tar").stat().st_size
    cuts = first_times(6 if has_ranges else 1, "cut", "000.tar")  # Six are more than it has tries.
    server.fault = lambda request: (
        request.range != "bytes=0-0" and (cuts(request) or "no ranges" * (not has_ranges))
    )
    toy.run(data_path=f"{server.url}/000.tar")
    left = [size >> cut for cut in range(7)] if has_ranges else [size, size]
    assert [count for _, count in server.sent] == left
    toy.assert_right()


def test_a_tar_that_drips_is_named_and_holds_up_no_other(toy, serve, monkeypatch):
    monkeypatch.setattr(client, "_SLOW_SECONDS", 0.4)
    server, before_its_last_try = toy.fill(18, "shards") and serve(), set()

    def drip(request):
        if request[:2] == ("GET", "003.tar"):
            before_its_last_try.update(name for name, _ in server.sent)
            return "dripping"

    server.fault = drip
    printed = toy.run(data_path=f"{server.url}/*.tar", status=1)
    assert "003.tar: it cannot be fetched (the server is silent or very slow). Trying again" in printed
    assert "5 done, 0 skipped, 1 failed" in printed and len(before_its_last_try) == 6


class SureQuota(Quota):
    """Its clock stands still until it has refused a download, so even a slow machine reaches the limit."""

    has_refused = False

    def refusal(self, kind):
        if kind == "resolvers" and not self.has_refused:
            self._began = time.monotonic() - 100
        headers = super().refusal(kind)
        self.has_refused |= kind == "resolvers" and bool(headers)
        return headers


@pytest.mark.exhaustive(but=["hf"])
@pytest.mark.parametrize("protocol", ["hf", "http"])
def test_a_run_waits_for_the_rate_limit_and_says_so(toy, serve, capfd, protocol):
    server = toy.fill(12, "shards") and serve("hub")
    server.access, server.page, server.quota = "public", 3, SureQuota(seconds=1, api=2, resolvers=3)
    folder = server.url if protocol == "hf" else f"{server.endpoint}/datasets/lab/photos/resolve/main"
    printed = toy.run(data_path=f"{folder}/{{000..009..3}}.tar", num_workers=2) + capfd.readouterr().err
    assert "its rate limit is reached). Trying again in 2.0 s" in printed and 0 < server.quota.refused < 20
    toy.assert_right()


@pytest.mark.parametrize(("window", "waits"), [(274, [275]), (86_400, [])])
def test_a_wait_lasts_as_long_as_the_hub_asks_but_not_a_day(toy, serve, monkeypatch, window, waits):
    server, slept = toy.fill(3, "shards") and serve("hub"), []
    server.quota = Quota(seconds=window, api=0)

    def sleep(seconds):
        slept.append(seconds)
        server.quota = Quota()

    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=sleep))
    assert "rate limit is reached" in toy.run(data_path=f"{server.url}/*.tar", status=int(not waits))
    assert slept == waits


# Secrets and refusals


def test_no_secret_is_kept_or_shown_and_a_new_signature_changes_nothing(toy, serve):
    server = toy.fill(9, "shards") and serve()
    login = "Basic " + base64.b64encode(b"me:my SECRET").decode()
    server.admits = lambda request: request.headers["Authorization"] == login and "=SECRET" in request.path
    server.fault = lambda request: "cut" if request.name == "006.tar" else None
    host = server.url.replace("//", "//me:my SECRET@")

    printed = toy.run(data_path=f"{host}/{{000..009..3}}.tar?Signature=SECRET/1 SECRET&Expires=1", status=1)
    assert (
        "2 done, 0 skipped, 2 failed" in printed and f"{server.url}/009.tar: the server does not" in printed
    )
    server.fault = lambda _: None
    printed += toy.run(data_path=f"{host}/*.tar?Signature=SECRET2")
    assert "1 done, 2 skipped" in printed
    for wrong in ("*.zip", "{.tar", "", "000.tar{?a=SECRET,?b=SECRET}"):
        printed += toy.run(data_path=f"{host}/{wrong}?Signature=SECRET", status=2)
    for wrong in (
        "s3://KEY:SECRET@bucket/0.tar",
        f"pipe:curl -u me:SECRET {server.url}/{{000,003}}.tar",
        f"cached::{host}/0.tar?a=SECRET",
        f"HTTP{host[4:]}/0.tar?SECRET",
    ):
        printed += toy.run(data_path=wrong, status=2)
    printed += toy.run(data_path=f"{host}/000.tar?Signature=SECRET", layout="files", status=2)
    printed += toy.run(f"{host}/003.tar", data_path=f"{host}/000.tar", status=2)  # as from bare braces
    printed += toy.run(data_path=f" {host}/000.tar", status=2)
    printed += toy.run(data_path="pipe:cat SECRET", layout="files", status=2)
    assert "SECRET" not in printed
    assert not any(b"SECRET" in path.read_bytes() for path in toy.output.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (
            "403 for url 'https://cdn.example/a/b?X-Amz-Signature=1/2&c=3'",
            "403 for url 'https://cdn.example/a/b",
        ),
        ("https://TOKEN@host:8000/a@b.tar?TOKEN", "https://host:8000/a@b.tar"),
        ("{https://h/a.tar?s=1,https://h/b.tar?s=2}", "{https://h/a.tar,https://h/b.tar}"),
        ("https://h/{a,b}.tar?s=1,2", "https://h/{a,b}.tar"),
        ("https://host:8000/a@b.tar", "https://host:8000/a@b.tar"),
        ("s3://KEY:SE/CRET@bucket/0000?.tar", "s3://bucket/0000?.tar"),
        ("hf://datasets/lab/photos@v1/*.tar", "hf://datasets/lab/photos@v1/*.tar"),
        ("https://me:SE CRET@host/my a.tar?Signature=SE CRET&b=c d", "https://host/my a.tar"),
        ("s3://KEY:SE CRET@bucket/0.tar", "s3://bucket/0.tar"),
        ("pipe:curl -H 'X-Key: SECRET' https://host/0.tar", "pipe:..."),
        ("abfs://photos@lab.dfs.core.windows.net/*.tar", "abfs://photos@lab.dfs.core.windows.net/*.tar"),
        ("abfs://photos:SECRET@lab/*.tar", "abfs://lab/*.tar"),
        ("See https://host/a?b=SECRET and ask me@lab", "See https://host/a and ask me@lab"),
        ("Illegal header value b'Bearer hf_1'", "Illegal header value b'"),
    ],
)
def test_what_counts_as_a_secret(text, shown):
    assert without_secrets(text) == shown


@pytest.mark.parametrize("ending", ["tar", "parquet"])
def test_a_gated_data_set_stops_before_the_model_is_loaded(toy, serve, ending):
    put_any(toy.data / f"0.{ending}", [0])
    server, toy.layout = serve("hub"), "shards"
    server.access, server.token = "gated", "another"
    for mode in (["--dry-run"], []):
        printed = toy.run(*mode, data_path=f"{server.url}/*", status=1)
        assert GATED in printed and not toy.traced("load") and not toy.output.exists()
    server.token = servers.TOKEN
    assert "1 done" in toy.run(data_path=f"{server.url}/*") and toy.traced("load")


def test_expired_credentials_for_a_bucket_are_named_at_once(toy, serve):
    server = toy.fill(9, "shards") and serve("s3")
    server.fault = lambda request: 400 if request.name == "003.tar" else None
    printed = toy.run(data_path=f"{server.url}/*.tar", status=1)
    assert "003.tar: access is refused" in printed and "credentials may be wrong or expired" in printed
    assert sum(request.name == "003.tar" for request in server.requests) <= 3  # botocore asks for the region


def test_a_wrong_token_for_the_hub_is_named_but_not_shown(toy, serve):
    server = toy.fill(3, "shards") and serve("hub")
    server.token = "another"
    printed = toy.run(data_path=f"{server.url}/*.tar", status=2)
    assert "without a login" in printed and servers.TOKEN not in printed


@pytest.mark.parametrize("kind", KINDS)
def test_a_url_without_data_is_refused(toy, serve, kind):
    put(toy.fill(3, "shards").data / "folder/t.csv", "text\na cat\n")
    url = serve(kind).url
    for path, message in {
        "**.zip": "No file matches",
        "missing.tar": "missing.tar: the server does not have it",
        "missing/*.tar": "such as 's3://bucket/data/*.tar'",
        "{folder,missing}/*": "such as 's3://bucket/data/*.tar'",
        "folder": "such as 's3://bucket/data/*.tar'",
        "folder/t.csv": "only tars, zips and parquet files are read from a server",
    }.items():
        assert message in toy.run(data_path=f"{url}/{path}", status=2)
    assert "a pattern" in toy.run(data_path=url, status=2).replace("brace ", "a ")
    assert not toy.output.exists()


def test_another_protocol_of_fsspec_is_read_too(toy):
    toy.fill(6, "shards").run(data_path=f"file://{toy.data}/*.tar")
    toy.assert_right()


def test_a_missing_package_is_named(toy, monkeypatch):
    toy.layout = "shards"
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(import_module("fsspec.registry")._registry, "s3", raising=False)
    assert "s3fs" in toy.run(data_path="s3://bucket/*.tar", status=2)
    assert "Cannot read nothing:// URLs" in toy.run(data_path="nothing://bucket/0.tar", status=2)


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("vae_latents", "--layout=webdataset --data-path=. --output=URL"),
        ("vae_latents", "--data-path=URL --output=out"),
        ("vae_latents", "--layout=pixart-sigma --data-path=URL"),
        ("text_features", "--model-path=none --layout=webdataset --data-path=. --output=URL"),
        ("text_features", "--model-path=none --layout=pixart-alpha --data-path=URL"),
        ("text_features", "--model-path=none --anno-file=URL"),
        ("text_features", "--model-path=MODEL --anno-file=rows.jsonl"),
        ("vq_codes", "--data-path=. --code-path=URL"),
        ("sd_attention", "--image-root=. --cache-dir=URL"),
    ],
)
def test_a_url_for_an_output_or_another_layout_is_refused(tmp_path, monkeypatch, models, script, flags):
    monkeypatch.chdir(tmp_path)
    put_lines(tmp_path / "rows.jsonl", [{"text": "a cat", "text_fea": "s3://bucket/0.pt"}])
    flags = flags.replace("URL", "s3://bucket/x").replace("MODEL", str(models.pyramid))
    assert "not a URL. Download an input first" in run(f"extract_{script}", *flags.split(), status=2)
    assert os.listdir() == ["rows.jsonl"]
