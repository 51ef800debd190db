"""A process that runs functions for its parent, is replaced when it hangs or dies, and never
outlives the parent. Its temporary files are in one folder, which goes with it."""

import contextlib
import ctypes
import gc
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from tenset.errors import NoRoomError, TensetError
from tenset.system.files import new_temporary_path, remove, temporary_folder, temporary_paths
from tenset.system.imports import import_without_torch

_PR_SET_PDEATHSIG = 1
_START_SECONDS, _EXIT_SECONDS = 300, 2
# Idle threads of either library would spin, on the cores where others build or time.
_QUIET_POOLS = {"OPENBLAS_NUM_THREADS": "1", "TVM_THREAD_POOL_SPIN_COUNT": "10000"}
# Not `python -m`, which would let files in the user's folder stand in for modules.
_BOOT = (
    "import sys; sys.path[:] = sys.argv[4:]; from tenset.system.worker import serve; "
    "serve(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])"
)


class CallFailed(Exception):
    """The function raised, or the process died."""


class CallTimedOut(CallFailed):
    pass


class Worker:
    def __init__(self, module: str) -> None:
        """Imports `module` at once, so that no call's time limit pays for it."""
        self._module = module
        self.deadline, self._is_closed = 0.0, False
        self._start()

    def _start(self) -> None:
        self._folder = new_temporary_path()
        temporary_paths.add(self._folder)
        self.connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-c",
                    _BOOT,
                    str(theirs.fileno()),
                    str(os.getpid()),
                    self._module,
                    *filter(None, sys.path),
                ],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the parent
                env=os.environ | _QUIET_POOLS | {"TMPDIR": str(self._folder)},
            )
        self._is_ready = False

    def wait_until_ready(self) -> None:
        if not self._is_ready:
            try:
                self._receive(time.monotonic() + _START_SECONDS)
            except CallFailed as error:
                raise TensetError(
                    f"a worker process cannot start ({error}); "
                    "check free memory, or install tenset again"
                ) from error
            self._is_ready = True

    def submit(self, seconds: float, function: Callable[..., Any], *arguments: Any) -> None:
        if self._process.poll() is not None and self._is_ready:  # killed while it was idle
            self._restart()
        self.wait_until_ready()
        self.connection.send((function, arguments))
        self.deadline = time.monotonic() + seconds

    def result(self) -> Any:
        return self._receive(self.deadline)

    def call(self, seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
        self.submit(seconds, function, *arguments)
        return self.result()

    def _receive(self, deadline: float) -> Any:
        try:
            if not self.connection.poll(max(deadline - time.monotonic(), 0)):
                self._restart()
                raise CallTimedOut("it took too long")
            succeeded, value = self.connection.recv()
        except (EOFError, OSError) as error:
            status = self._process.wait()
            self._restart()
            if status == -signal.SIGXFSZ:
                raise NoRoomError(
                    "a kernel cannot be written (File too large); raise 'ulimit -f'"
                ) from None
            raise CallFailed(signal.strsignal(-status) if status < 0 else "it exited") from error
        if isinstance(value, NoRoomError):
            raise value
        if not succeeded:
            raise CallFailed(value)
        return value

    def _restart(self) -> None:
        self._stop()
        if self._is_closed:  # by another thread, during a call
            raise CallFailed("it was closed")
        self._start()

    def close(self) -> None:
        self._is_closed = True
        self._stop()

    def _stop(self) -> None:
        if self._process.returncode is None:  # so its number is not yet another's
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with any compiler that it started
        # A Ctrl-C inside Popen.poll can leave its lock held, and a plain wait would never return.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        remove(self._folder)
        temporary_paths.discard(self._folder)
        self.connection.close()


def serve(descriptor: int, parent: int, module: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    connection = Connection(descriptor)
    tempfile.tempdir = os.environ["TMPDIR"]
    folder = Path(tempfile.tempdir)
    function: Callable[..., Any] = _load
    arguments: tuple[Any, ...] = (module,)
    while True:
        try:
            # Only during a call, so that an idle worker that is killed leaves nothing.
            with temporary_folder(path=folder):
                value = function(*arguments)
            connection.send((True, value))
            del value
        except NoRoomError as error:
            connection.send((False, NoRoomError(str(error).replace(f"/{folder.name}", ""))))
        except Exception as error:  # whatever it is, it costs one call
            connection.send((False, " ".join(str(error).split())[:300] or type(error).__name__))
        function, arguments = connection.recv()


def _load(module: str) -> None:
    import_without_torch("tvm_ffi", module)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # LLVM would exit as if the program were at fault
    gc.freeze()  # or every full collection walks all of TVM
