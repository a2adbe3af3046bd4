"""Start Python programs as forks of one process that has already imported the large libraries.

A new interpreter would spend 3 to 8 CPU seconds on those imports. A fork is a real process, with its own
session, folder, environment and exit status. The server imports nothing from this repository.
"""

import atexit
import contextlib
import fcntl
import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import types
from importlib import import_module
from pathlib import Path

FOLDER_VARIABLE = "FEATCACHE_FORK_SERVER"  # The server lives as long as this folder and its owner do.
_PRELOADED = [
    "torch.distributed.run",
    "torchvision",
    "diffusers.models.autoencoders",
    "diffusers.pipelines.pipeline_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.t5.modeling_t5",
    "h5py",
    "typer",
]
# The interpreter or a library reads the variables with these prefixes when it starts.
_READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "HOME", "XDG_", "OMP_", "CUDA_", "TRITON_", "HF_", "USE_")
_LAUNCHERS = ("torch.distributed.run", "torch.distributed.launch", "accelerate.commands.launch")


@contextlib.contextmanager
def offered(folder):
    """Let this process and its children use one server, which starts when it is first needed."""
    Path(folder, "setup.json").write_text(json.dumps({"owner": os.getpid(), "env": dict(os.environ)}))
    os.environ[FOLDER_VARIABLE] = str(folder)
    try:
        yield
    finally:
        del os.environ[FOLDER_VARIABLE]


def can_start(command, env):
    """Whether a fork would do what a new interpreter does with this command and environment."""
    if sys.platform != "linux" or FOLDER_VARIABLE not in os.environ or command[0] != sys.executable:
        return False
    if command[1].startswith("-") and command[1] not in ("-c", "-m"):
        return False
    if any(Path(folder, "sitecustomize.py").exists() for folder in _python_path(env)):
        return False
    return _read_at_start(env) == _read_at_start(_setup(os.environ[FOLDER_VARIABLE])["env"])


class Fork:
    """The part of `subprocess.Popen` that the tests and torchrun use. The process leads a new session.

    Its output and errors go to one pipe, unless `outputs` gives a descriptor for each.
    """

    def __init__(self, command, env, cwd=None, outputs=None):
        self.args, self.returncode = command, None
        self._server, self._printed, self._pipe = _connect(), b"", None
        if outputs is None:
            reading, writing = os.pipe()
            self._pipe = open(reading, "rb", buffering=0)  # noqa: SIM115 (it lives as long as this object)
        order = {"arguments": command[1:], "env": dict(env), "cwd": os.path.abspath(cwd or ".")}
        socket.send_fds(self._server, [json.dumps(order).encode()], outputs or [writing, writing])
        if outputs is None:
            os.close(writing)
        self.pid = int(self._server.recv(32))

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._server], [], [], timeout)[0]:
            self.returncode = int(self._server.recv(32))
            self._server.close()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def communicate(self, timeout=300):
        deadline = time.monotonic() + timeout
        while not self._pipe.closed:
            if not select.select([self._pipe], [], [], max(0, deadline - time.monotonic()))[0]:
                raise subprocess.TimeoutExpired(self.args, timeout, self._printed)
            if text := self._pipe.read(1 << 16):
                self._printed += text
            else:
                self._pipe.close()
        self.wait(max(0, deadline - time.monotonic()))
        return self._printed.decode().replace("\r\n", "\n").replace("\r", "\n"), None

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _setup(folder):
    return json.loads(Path(folder, "setup.json").read_text())


def _read_at_start(env):
    return {name: env[name] for name in env if name.startswith(_READ_AT_START) and name != "PYTHONPATH"}


def _python_path(env):
    return [os.path.abspath(folder) for folder in env.get("PYTHONPATH", "").split(os.pathsep) if folder]


def _connect():
    folder = os.environ[FOLDER_VARIABLE]
    address = os.path.join(folder, "socket")
    with open(os.path.join(folder, "socket.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.path.exists(address):
            _start_server(folder, address)
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(address)
    return connection


def _start_server(folder, address):
    # A script sets the log level before it imports torch, which a fork cannot do.
    env = _setup(folder)["env"] | {"PYTHONPATH": "", "TORCH_CPP_LOG_LEVEL": "ERROR"}
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen(64)
        listener.set_inheritable(True)
        command = [sys.executable, __file__, folder, str(listener.fileno())]
        silent = [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in (0, 1)]
        os.posix_spawn(sys.executable, command, env, file_actions=silent, setsid=True)


def _serve(folder, listener):
    """Returns the order in each fork. The server exits from here, and ends the forks that still run."""
    owner, running = _setup(folder)["owner"], {}
    for name in _PRELOADED:
        import_module(name)
    gc.freeze()
    while os.path.exists(folder) and os.path.exists(f"/proc/{owner}"):
        if select.select([listener], [], [], 0.02 if running else 0.5)[0]:
            client, _ = listener.accept()
            order, outputs, *_ = socket.recv_fds(client, 1 << 20, 2)
            if not order:  # The client was killed.
                continue
            if not (pid := os.fork()):
                os.setsid()
                client.send(b"%d" % os.getpid())
                for connection in (listener, client, *running.values()):
                    connection.close()
                for number, output in enumerate(outputs, 1):
                    os.dup2(output, number)
                    os.close(output)
                return json.loads(order)
            running[pid] = client
            for output in outputs:
                os.close(output)
        while running and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with running.pop(ended[0]) as client, contextlib.suppress(OSError):
                client.send(b"%d" % os.waitstatus_to_exitcode(ended[1]))
    for pid in running:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    os._exit(0)


def _run(arguments, env, cwd):
    """Do what the interpreter does with its arguments."""
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.modules["tempfile"].tempdir = None
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    first, *rest = arguments
    own_folder = {"-c": "", "-m": cwd}.get(first, os.path.dirname(os.path.realpath(first)))
    sys.path[:0] = [own_folder, *_python_path(env)]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if first == "-c":
        sys.argv = ["-c", *rest[1:]]
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    elif first == "-m":
        sys.argv = rest
        if rest[0] in _LAUNCHERS:
            _fork_the_ranks(rest[0])
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv, main.__file__ = arguments, os.path.abspath(first)
        exec(compile(Path(first).read_bytes(), main.__file__, "exec"), vars(main))


def _fork_the_ranks(launcher):
    """The launcher is the real one, but it asks the server for its ranks."""
    from torch.distributed.elastic.multiprocessing.subprocess_handler import subprocess_handler

    def start(args, env, stdout, stderr, **options):
        command = [args[0], *args[1 + (args[1] == "-u") :]]
        if stdout or stderr or not can_start(command, env):
            return subprocess.Popen(args, env=env, stdout=stdout, stderr=stderr, **options)
        return Fork(command, env, outputs=[1, 2])

    subprocess_handler.Popen = start
    sys.modules.pop(launcher, None)  # Otherwise runpy warns that it was imported before.


def _main(folder, descriptor):
    del sys.path[0]
    order = _serve(folder, socket.socket(fileno=int(descriptor)))
    status = 0
    try:
        _run(**order)
    except SystemExit as end:
        status = end.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = 1
    # This is the interpreter's own exit, without the second that it takes to free the libraries.
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    _main(*sys.argv[1:])
