"""The simulated machine's devices, streams, events and memory.

Work is computed at once, but a copy to or from pinned memory only ends when the host waits for it.
"""

import contextlib
import functools
import os
import tempfile
import threading
import time
import weakref
from collections import deque
from dataclasses import dataclass, field

import torch

GPUS = 4
MEMORY = 80 << 30


@dataclass
class Machine:
    capability: tuple = (9, 0)
    limit: int = MEMORY
    used: int = 0
    peak: int = 0
    touched: set = field(default_factory=set)  # the GPUs on which the process would have a context
    forbids_waits: bool = False
    has_crashed: bool = False  # as after an illegal access: the launch returns, and all later calls fail


machine = Machine()
blocks, pinned = {}, set()  # device and pinned memory, by storage
_owner = os.getpid()
_thread = threading.local()
_faults = tempfile.TemporaryFile("a+", buffering=1)  # noqa: SIM115 (a file, so that forked workers reach it)


def fault(rule):
    """CUDA raises nothing for these. Values would only be wrong now and then."""
    print(rule, file=_faults)


def take_faults():
    _faults.seek(0)
    found = set(_faults.read().splitlines())
    _faults.seek(0)
    _faults.truncate()
    return found


def current_device():
    return getattr(_thread, "device", 0)


def exchange_device(index):
    """Make a GPU the thread's current one, and give the one before. As in torch, -1 does nothing."""
    if index < 0:
        return -1
    before, _thread.device = current_device(), index
    return before


def index_of(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


def touch(device=None):
    if os.getpid() != _owner:
        fault("CUDA is used in a forked child")
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    if machine.has_crashed:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    machine.touched.add(index_of(device))
    return index_of(device)


class Stream:
    def __init__(self, device=None):
        self.index = touch(device)
        self.queued = self.finished = 0  # counts of operations
        self.follows = {}  # for other streams, how many of their operations this one has waited for
        self._endings = deque()

    def enqueue(self, at_its_end=None):
        self.queued += 1
        if at_its_end:
            self._endings.append((self.queued, at_its_end))
        return self.queued

    def finish(self, count):
        while self._endings and self._endings[0][0] <= count:
            self._endings.popleft()[1]()
        self.finished = max(self.finished, count)

    def wait_stream(self, other):
        self.follows[other] = other.queued


_default_stream = functools.cache(Stream)


def current_stream(device=None):
    return getattr(_thread, "streams", {}).get(index_of(device)) or _default_stream(index_of(device))


@contextlib.contextmanager
def stream(chosen):
    streams, device = getattr(_thread, "streams", {}), exchange_device(chosen.index)
    _thread.streams = streams | {chosen.index: chosen}
    try:
        yield
    finally:
        _thread.streams, _thread.device = streams, device


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self._timed, self._marks = enable_timing, {}

    def record(self, on=None):
        on = on or current_stream()
        touch(on.index)
        self._marks, self._moment = on.follows | {on: on.enqueue()}, time.perf_counter()

    def synchronize(self):
        for each, count in self._marks.items():
            each.finish(count)

    def query(self):
        return all(each.finished >= count for each, count in self._marks.items())

    def elapsed_time(self, end):
        if not all(event._timed and event.query() for event in (self, end)):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end._moment - self._moment)


def synchronize(device=None, why="synchronize"):
    """The host waits for all that the device has been given."""
    if machine.forbids_waits:
        raise RuntimeError(f"called a synchronizing CUDA operation ({why})")
    event = Event()
    event.record(current_stream(device))
    event.synchronize()


@dataclass
class Block:
    """One allocation on a device."""

    size: int
    stream: Stream
    written: int = 0  # by which of that stream's operations
    shared_with: set = field(default_factory=set)  # the streams of record_stream


def storage_of(tensor):
    return tensor.untyped_storage()._cdata


def note_write(values, index):
    """Count the CPU tensor `values` as memory of a GPU, which its current stream has just written."""
    key, size = storage_of(values), values.untyped_storage().nbytes()
    if key not in blocks:
        if machine.used + size > machine.limit:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        blocks[key] = Block(size, current_stream(index))
        machine.used += size
        machine.peak = max(machine.peak, machine.used)
        weakref.finalize(values.untyped_storage(), _free, key).atexit = False
    blocks[key].written = current_stream(index).enqueue()


def pin(tensor):
    touch()
    pinned.add(storage_of(tensor))
    weakref.finalize(tensor.untyped_storage(), _free, storage_of(tensor)).atexit = False
    return tensor


def _free(key):
    if os.getpid() != _owner:
        fault("device or pinned memory is freed in a forked child")
    pinned.discard(key)
    if key in blocks:
        machine.used -= blocks.pop(key).size
