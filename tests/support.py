"""Running the scripts as users do, and making their inputs."""

import contextlib
import fcntl
import io
import json
import os
import signal
import socket
import subprocess
import sys
import tarfile
import time
from functools import cached_property
from importlib import import_module
from pathlib import Path

import h5py
import numpy as np
from PIL import Image
from typer.testing import CliRunner

from tests import fork_server

ROOT = Path(__file__).parent.parent
PHOTOS = ROOT / "examples" / "photos"
PHOTO_NAMES = ["animals/chelsea.png", "people/astronaut.png", "things/coffee.png", "things/rocket.jpg"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
DEFAULT_FLAGS = ()  # for each run in this process, whose own flags come later and win


def run(script, *arguments, status=0, **flags):
    """Run a script's command line in this process, and return all that it printed."""
    command = words(*DEFAULT_FLAGS, *arguments, **flags)
    result = CliRunner().invoke(import_module(script).app, command, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def words(*arguments, **flags):
    return [*map(str, arguments), *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())]


def start(*command, cwd=None, env=None, fresh=False):
    """Start a program in a session of its own, with its output and errors in one pipe.

    This Python is forked from a server that has imported the large libraries, unless `fresh` is set.
    """
    command, env = words(*command), os.environ if env is None else env
    if not fresh and fork_server.can_start(command, env):
        return fork_server.Fork(command, env, cwd)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=cwd, env=env, start_new_session=True, **pipes)


def execute(*command, status=0, fresh=None, **options):
    """Run a program, and return all that it printed. `python -c` is fresh, as it often asks about imports."""
    process = start(*command, fresh="-c" in command[1:2] if fresh is None else fresh, **options)
    try:
        return finish(process, status, seconds=300)
    finally:
        process.kill()


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def noise(seed, height=8, width=8):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


def image_bytes(pixels, format="PNG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels).save(buffer, format, **options)
    return buffer.getvalue()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def put_lines(path, rows):
    return put(path, "".join(json.dumps(row) + "\n" for row in rows))


def put_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
    return path


def tar_members(path):
    with tarfile.open(path) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def visible_files(root):
    names = (path.relative_to(root) for path in root.rglob("*") if path.is_file())
    return sorted(str(name) for name in names if not any(part.startswith(".") for part in name.parts))


def shard_files(*names):
    """What a folder with these shards lists."""
    return [
        ".featcache",
        *(name + ending for name in names for ending in (".table.npy", ".tar")),
        "index.json",
    ]


def snapshot(root):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in root.rglob("*")}


def read_maps(cache):
    """With plain h5py, holding that each name is in exactly one rank file."""
    maps = {}

    def collect(group, prefix):
        for name in group:
            if isinstance(group[name], h5py.Group):
                collect(group[name], f"{prefix}{name}/")
            else:
                assert prefix + name not in maps
                maps[prefix + name] = group[name][()]

    for path in cache.glob("rank_*.h5"):
        with h5py.File(path) as file:
            collect(file, "")
    return maps


class Models:
    """Random-weight stand-ins on disk. Each is made once, by the first worker that asks for it."""

    def __init__(self, folder):
        self.folder = folder

    def make(self, kind, name, *arguments, **options):
        """`kind` is a function of examples.stand_ins, or "pipeline"."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{path}.made", "a") as mark:
            fcntl.flock(mark, fcntl.LOCK_EX)
            if not os.path.getsize(mark.name):
                module = "examples.stand_in_pipelines" if kind == "pipeline" else "examples.stand_ins"
                getattr(import_module(module), kind)(path, *arguments, **options)
                mark.write("yes")
        return path

    vae = cached_property(lambda self: self.make("vae", "vae"))
    t5 = cached_property(lambda self: self.make("t5", "t5"))
    sd = cached_property(lambda self: self.make("stable_diffusion", "sd"))
    pyramid = cached_property(lambda self: self.make("pyramid", "pyramid"))
    vq16 = cached_property(lambda self: self.make("llamagen", "vq/16.pt"))
    vq8 = cached_property(lambda self: self.make("llamagen", "vq/8.pt", "VQ-8"))


class Toy:
    """tests/toy_extractor.py with its inputs, and what it should make of them, worked out by hand."""

    def __init__(self, folder):
        self.folder = folder
        self.data, self.output, self.trace = folder / "data", folder / "cache", folder / "trace"
        self.weights = put(folder / "model" / "gain.txt", "2")
        self.hold = folder / "hold"
        self.layout = "files"
        self._started = []

    @property
    def record(self):
        return self.output / ".featcache" / ("webdataset" if self.layout == "shards" else "toy")

    def fill(self, count, layout="files"):
        self.layout = layout
        if layout == "shards":
            for first in range(0, count, 3):
                numbers = range(first, min(first + 3, count))
                put_tar(
                    self.data / f"{first:03d}.tar", {f"{n:03d}.png": image_bytes(noise(n)) for n in numbers}
                )
        else:
            for number in range(count):
                put(self.data / f"c{number % 2}" / f"{number:03d}.png", image_bytes(noise(number)))
        return self

    def words(self, *arguments, **flags):
        own = {"data_path": self.data, "output": self.output, "weights": self.weights, "trace": self.trace}
        return words(*arguments, **(own | {"layout": self.layout, "device": "cpu"} | flags))

    def run(self, *arguments, status=0, **flags):
        self.trace.unlink(missing_ok=True)
        return run("tests.toy_extractor", *self.words(*arguments, **flags), status=status)

    def start(self, *arguments, launcher=(sys.executable,), env=None, fresh=False, **flags):
        command = [*launcher, ROOT / "tests" / "toy_extractor.py", *self.words(*arguments, **flags)]
        process = start(*command, env=os.environ | (env or {}), fresh=fresh)
        self._started.append(process)
        return process

    def start_held(self, *arguments, after=0, **flags):
        """Start a run, and return once it stalls, having encoded `after` items."""
        self.hold.touch()
        process = self.start(*arguments, hold=self.hold, hold_after=after, batch_size=1, **flags)
        wait_until(lambda: self.traced("held") or process.poll() is not None)
        assert process.poll() is None, process.communicate()[0]
        return process

    def start_srun(self, ranks, *arguments, **flags):
        """Processes with the environment that srun gives, which nobody supervises."""
        step = {
            "SLURM_STEP_NUM_TASKS": str(ranks),
            "SLURM_STEP_NODELIST": "localhost",
            "MASTER_PORT": str(free_port()),
        }
        places = ({"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)} for rank in range(ranks))
        return [self.start(*arguments, env=step | place, **flags) for place in places]

    def kill_all(self):
        self.hold.unlink(missing_ok=True)
        for process in self._started:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def traced(self, verb):
        lines = self.trace.read_text().splitlines() if self.trace.exists() else []
        return [line.partition(" ")[2] for line in lines if line.startswith(verb)]

    def decoded(self):
        return sorted(name.rpartition("/")[2] for name in self.traced("decode"))

    def recorded(self):
        return sum(path.read_bytes().count(b"\n") for path in self.record.glob("journal/*.log"))

    def stored(self):
        if self.layout == "hdf5":
            return read_maps(self.output)
        if self.layout == "shards":
            members = (pair for tar in self.output.glob("*.tar") for pair in tar_members(tar).items())
            return {name.replace("toy.npy", "png"): np.load(io.BytesIO(data)) for name, data in members}
        return {
            name[:-4]: np.load(self.output / name)
            for name in visible_files(self.output)
            if name.endswith(".npy")
        }

    def expected(self):
        if self.layout == "shards":
            files = dict(pair for tar in self.data.glob("*.tar") for pair in tar_members(tar).items())
        else:
            files = {name: (self.data / name).read_bytes() for name in visible_files(self.data)}
        pixels = {name: np.asarray(Image.open(io.BytesIO(data))) for name, data in files.items()}
        gain = float(self.weights.read_text())
        return {
            name: (image.transpose(2, 0, 1).reshape(24, 8) / 127.5 - 1) * gain
            for name, image in pixels.items()
        }

    def assert_right(self, *, complete=True, tolerance=1e-6):
        stored, expected = self.stored(), self.expected()
        assert stored.keys() == expected.keys() if complete else stored.keys() <= expected.keys()
        for name, feature in stored.items():
            np.testing.assert_allclose(feature, expected[name], atol=tolerance, err_msg=name)


def finish(process, status=0, seconds=120):
    output = process.communicate(timeout=seconds)[0]
    assert process.returncode == status, output
    return output


def journal(record):
    """The newest entry for each key in a record's folder, as docs/cache.md describes the format."""
    lines = (line for path in sorted(record.glob("journal/*.log")) for line in path.read_text().splitlines())
    return {entry[0]: entry for entry in (json.loads(line[9:]) for line in lines)}
