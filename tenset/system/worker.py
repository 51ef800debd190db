"""A process that runs functions for its parent, is replaced when it hangs or dies, and never
outlives the thread that started it. Its temporary files are in one folder, which goes with it."""

import ctypes
import gc
import math
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn

from tenset.errors import NoRoomError, TensetError
from tenset.system.files import new_temporary_path, remove, temporary_folder, temporary_paths
from tenset.system.imports import claim_process, import_quickly

_PR_SET_PDEATHSIG = 1
_START_SECONDS = 300
# Idle threads of either library would spin, on the cores where others build or time.
_QUIET_POOLS = {"OPENBLAS_NUM_THREADS": "1", "TVM_THREAD_POOL_SPIN_COUNT": "10000"}
# Or glibc gives a call's memory back to the kernel, and the next call faults it in again.
_KEPT_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
# Not `python -m`, which would let files in the user's folder stand in for modules.
_BOOT = (
    "import sys; sys.path[:] = sys.argv[3:]; from tenset.system.worker import serve_module; "
    "serve_module(int(sys.argv[1]), sys.argv[2])"
)


class CallFailed(Exception):
    """The function raised, or the process died."""

    error: TensetError | None = None  # what it raised, if that was one of ours


class CallTimedOut(CallFailed):
    pass


class Worker:
    def __init__(self, subject: object) -> None:
        """A string names a module, which a new interpreter imports. Any other subject is inherited
        by a fork, so it is never pickled. The process starts with `start`, or the first call."""
        self._subject, self._is_closed, self.is_ready = subject, False, False
        self._pid, self._folder = 0, Path()
        self._changing, self._calling = threading.RLock(), threading.RLock()

    def start(self) -> None:
        with self._changing:
            if self._is_closed:  # by another thread
                raise CallFailed("it was closed")
            if not self._pid:
                self._connection, theirs = Pipe()
                with theirs:
                    is_module = isinstance(self._subject, str)
                    self._pid = self._spawn(theirs) if is_module else self._fork(theirs)

    def _spawn(self, connection: Connection) -> int:
        self._folder = new_temporary_path()
        temporary_paths.add(self._folder)
        words = [_BOOT, str(os.getpid()), str(self._subject), *filter(None, sys.path)]
        return os.posix_spawn(
            sys.executable,
            [sys.executable, "-P", "-c", *words],
            os.environ | _QUIET_POOLS | _KEPT_HEAP | {"TMPDIR": str(self._folder)},
            file_actions=[
                (os.POSIX_SPAWN_DUP2, connection.fileno(), 0),
                *((os.POSIX_SPAWN_OPEN, each, os.devnull, os.O_WRONLY, 0) for each in (1, 2)),
            ],
            setsid=True,  # Ctrl-C is for the parent
        )

    def _fork(self, connection: Connection) -> int:
        parent = os.getpid()
        if pid := os.fork():
            return pid
        try:
            os.setsid()
            _serve(connection, parent, lambda: self._subject, None)
        finally:
            os._exit(1)

    def wait_until_ready(self) -> None:
        """So that no call's time limit pays for the start."""
        with self._calling:
            if self.is_ready and self._connection.poll():  # it was killed while it was idle
                self.stop()
            self.start()
            if not self.is_ready:
                try:
                    self._receive(_START_SECONDS)
                except CallFailed as error:
                    raise TensetError(
                        f"a worker process cannot start ({error}); "
                        "check free memory, or install tenset again"
                    ) from error
                self.is_ready = True

    def call(self, seconds: float, function: Callable[..., Any] | str, *arguments: Any) -> Any:
        """A string names a function of the subject, so that this process need not import it."""
        with self._calling:
            self.wait_until_ready()
            with suppress(OSError):  # it has died, as the answer will show
                self._connection.send((function, arguments))
            return self._receive(seconds)

    def _receive(self, seconds: float) -> Any:
        try:
            if not self._connection.poll(seconds if seconds < math.inf else None):
                self.stop()
                raise CallTimedOut("it took too long")
            value, failure = self._connection.recv()
        except (EOFError, OSError) as error:
            status = self.stop(patience_seconds=1)
            if status == -signal.SIGXFSZ:
                raise NoRoomError(
                    "a kernel cannot be written (File too large); raise 'ulimit -f'"
                ) from None
            raise CallFailed(signal.strsignal(-status) if status < 0 else "it exited") from error
        if failure:
            raise failure.error if isinstance(failure.error, NoRoomError) else failure
        return value

    def stop(self, patience_seconds: float = 0) -> int:
        """Returns its exit status, or minus its signal. The next call starts another."""
        with self._changing:
            pid, self._pid, self.is_ready = self._pid, 0, False
            if not pid:
                return 0
            status, end = 0, time.monotonic() + patience_seconds
            # It is reaped last, so that its number is not yet another's.
            with suppress(ChildProcessError):  # a caller that ignores SIGCHLD leaves none to reap
                while time.monotonic() < end and not os.waitid(
                    os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT
                ):
                    time.sleep(0.001)
                for kill in (os.kill, os.killpg):  # with any compiler that it started
                    with suppress(ProcessLookupError):
                        kill(pid, signal.SIGKILL)
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            if self._folder in temporary_paths:
                remove(self._folder)
                temporary_paths.discard(self._folder)
            return status

    def close(self) -> None:
        """For good. A call in another thread fails."""
        self._is_closed = True
        self.stop()


def serve_module(parent: int, module: str) -> NoReturn:
    def load() -> object:
        claim_process()
        import_quickly("tvm_ffi", module, only_compiler=module.startswith("tenset.backend."))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # LLVM would exit as if a program were wrong
        return sys.modules[module]

    connection = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    tempfile.tempdir = os.environ["TMPDIR"]
    _serve(connection, parent, load, Path(tempfile.tempdir))


def _serve(
    connection: Connection, parent: int, load: Callable[[], object], folder: Path | None
) -> NoReturn:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    subject = None

    def begin() -> None:
        nonlocal subject
        subject = load()
        gc.freeze()  # or every full collection walks all of TVM

    function: Any = begin
    arguments: tuple[Any, ...] = ()
    while os.getppid() == parent:
        try:
            # Only during a call, so that an idle worker that is killed leaves nothing.
            with temporary_folder(path=folder) if folder else nullcontext():
                function = getattr(subject, function) if isinstance(function, str) else function
                value = function(*arguments)
            connection.send((value, None))
            del value
        except Exception as error:  # whatever it is, it costs one call
            text = " ".join(str(error).split())
            text = text.replace(f"/{folder.name}", "") if folder else text
            failure = CallFailed(text[:300] or type(error).__name__)
            failure.error = type(error)(text) if isinstance(error, TensetError) else None
            connection.send((None, failure))
        function, arguments = connection.recv()
    sys.exit()
