"""Makes spawned children cheap in replays, by forking each from a process that has done nothing but import torch.

Unlike under the start method `forkserver`, the child stays the test's own. It has the same parent, descriptors and
environment as a spawned one, runs the same program, and ends in the same way.
"""

import ctypes
import gc
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing import reduction, util
from multiprocessing.connection import Connection, Pipe
from typing import Any
from unittest.mock import patch

# What a server imports. The second list is for a device that can't be used after the first and a fork.
_MODULES = (
    ("tolbot.plugin.children.child", "tolbot.shadow.inspector", "torch.distributed.tensor"),
    ("tolbot.plugin.children.child",),
)
# Importing torch reads none of these. A change to any other variable takes a new server.
_READ_LATER = ("MASTER_ADDR", "MASTER_PORT", "RANK", "LOCAL_RANK", "WORLD_SIZE", "PYTEST_CURRENT_TEST")
_MAX_SERVERS = 8
_SECONDS_FOR_THE_PROBE = 60
_PR_SET_CHILD_SUBREAPER = 36


class ForkServers:
    """One server for each environment that children are spawned with."""

    def __init__(self, device: str) -> None:
        self._device, self._pid = device, os.getpid()
        self._modules = list(_MODULES) if sys.platform == "linux" else []
        self._servers: dict[object, _Server] = {}

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Forks the processes that `multiprocessing` spawns inside this context, where that works."""
        original = util.spawnv_passfds

        def spawn(path: Any, args: Sequence[str], descriptors: Sequence[int]) -> int:
            if args[-1] == "--multiprocessing-fork" and args[-3] == "-c" and os.getpid() == self._pid:
                with suppress(OSError, EOFError):
                    if server := self._server(args[:-3]):
                        return server.start(args[-2], descriptors)
            return original(path, args, descriptors)

        with patch.object(util, "spawnv_passfds", spawn):
            yield

    def _server(self, python: Sequence[str]) -> "_Server | None":
        """Returns the server for this interpreter and environment, or None if forks can't use the device."""
        key = *python, frozenset(item for item in os.environ.items() if item[0] not in _READ_LATER)
        while key not in self._servers and self._modules:
            if len(self._servers) == _MAX_SERVERS:
                self._servers.pop(next(iter(self._servers))).close()
            server = _Server(python, self._modules[0])
            if server.can_use(self._device):
                self._servers[key] = server
            else:
                server.close()
                del self._modules[0]
        return self._servers.get(key)


class _Server:
    """The test's end of one server."""

    def __init__(self, python: Sequence[str], modules: Sequence[str]) -> None:
        self._channel, theirs = Pipe()
        program = (
            f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as m; m.serve({theirs.fileno()}, {modules})"
        )
        with theirs:
            self._process = subprocess.Popen([*python, "-c", program], pass_fds=[theirs.fileno()])

    def can_use(self, device: str) -> bool:
        """Returns whether a fork can compute on the device, which it can't if an import has initialised the driver."""
        program = (
            f"import os, signal, torch; signal.alarm({_SECONDS_FOR_THE_PROBE}); "
            f"os.dup2(os.open(os.devnull, os.O_WRONLY), 2); torch.ones(2, device={device!r}).sum().item(); os._exit(0)"
        )
        with suppress(OSError, EOFError):
            return os.waitpid(self.start(program, ()), 0)[1] == 0
        return False

    def start(self, program: str, descriptors: Sequence[int]) -> int:
        """Runs a program in a new child of this process, which inherits these descriptors. Returns its id."""
        numbers, prctl = list(dict.fromkeys((0, 1, 2, *descriptors))), ctypes.CDLL(None).prctl
        # The child is orphaned at once, and so passes to this process.
        prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            self._channel.send((program, numbers, {name: os.environ.get(name) for name in _READ_LATER}))
            with socket.socket(fileno=os.dup(self._channel.fileno())) as link:
                reduction.sendfds(link, numbers)
            pid: int = self._channel.recv()
            return pid
        finally:
            prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._channel.close()


def serve(descriptor: int, modules: Sequence[str]) -> None:
    """Imports the modules, and forks for each request. It returns only in a fork, once that has run its program."""
    import fcntl

    gc.disable()
    for name in modules:
        with suppress(ImportError):
            import_module(name)
    gc.freeze()
    gc.enable()
    with Connection(descriptor) as channel:
        program, numbers, received, variables = _fork_on_request(channel)
    # The numbers that were received may be among those that are wanted.
    spare = [fcntl.fcntl(own, fcntl.F_DUPFD, max(*numbers, *received) + 1) for own in received]
    for own in received:
        os.close(own)
    for own, number in zip(spare, numbers, strict=True):
        os.dup2(own, number)
        os.close(own)
    for name, value in variables.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    sys.argv.append("--multiprocessing-fork")
    exec(program, {})


def _fork_on_request(channel: Connection) -> tuple[str, list[int], list[int], dict[str, str | None]]:
    """Forks twice for each request, and returns the request in the grandchild once that has been adopted."""
    while True:
        try:
            program, numbers, variables = channel.recv()
        except EOFError:
            os._exit(0)
        with socket.socket(fileno=os.dup(channel.fileno())) as link:
            received = reduction.recvfds(link, len(numbers))
        reader, writer = Pipe(duplex=False)
        with reader, writer:
            if not (middle := os.fork()):
                middle = os.getpid()
                if pid := os.fork():
                    writer.send(pid)
                    os._exit(0)
                while os.getppid() == middle:
                    time.sleep(0.001)
                return program, numbers, received, variables
            writer.close()
            os.waitpid(middle, 0)
            channel.send(reader.recv())
        for own in received:
            os.close(own)
