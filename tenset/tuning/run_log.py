"""The log of a run: a fresh one, one that it goes on with, or one that it only reads. No log is
ever overwritten."""

import fcntl
import math
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from tenset.errors import TensetError
from tenset.measure.device import Device
from tenset.measure.peak import Peak
from tenset.program.target import Target
from tenset.program.task import Task
from tenset.records.compression import OPENERS
from tenset.records.task_file import (
    TaskFile,
    read_task_file,
    simulation_note,
    task_file_of,
    write_task_file,
)
from tenset.records.tuning_log import Trial, append_trials
from tenset.system.files import check_writable
from tenset.tuning.history import History, read_history
from tenset.tuning.inheritance import VariantOf
from tenset.tuning.options import Options
from tenset.tuning.progress import Progress

_PEAK_EVERY_SECONDS = 4


class RunLog(ExitStack):
    """A fresh one. It takes the next number after `base`, once there is something to measure."""

    def __init__(self, base: Path, progress: Progress, n_lines: int | None = None) -> None:
        super().__init__()
        self._base, self._progress, self._n_lines = base, progress, n_lines
        self.path: Path | None = None
        self._is_stale, self._peak_time = False, -math.inf

    def reserve(self) -> None:
        """Fails now if trials could not be appended."""
        if self._base.suffix in OPENERS:
            raise TensetError(
                f"{self._base}: a compressed log cannot grow; "
                "decompress it, or name one that ends in .json"
            )
        check_writable(self._base)
        if self.path:
            self.enter_context(_locked(self.path))

    def read(self, fresh: TaskFile, variant_of: VariantOf = lambda *_: None) -> History:
        self.task_file = fresh
        return History.empty(fresh)

    def begin(self, device: Device) -> None:
        if not self.path:
            self.path = start_log(self._base, self.task_file)
            self.enter_context(_locked(self.path))
        self._progress.note(f"Logging trials to {self.path}")
        if device.is_simulated:
            self._progress.note(simulation_note(device.threads))
            self.task_file, self._is_stale = replace(self.task_file, is_simulated=True), True
        self._peak = None if device.target.is_gpu else Peak(device)

    def append(self, trials: Sequence[Trial], tasks: Sequence[Task]) -> None:
        """The task file gets new tasks, and the variants that searches added to `tasks`, before
        any record names them; and the highest peak seen, since the machine's speed drifts."""
        assert self.path
        logged = list(self.task_file.tasks)
        if self._is_stale or any(t.program.variant not in logged[t.task].variants for t in trials):
            for at, task in enumerate(tasks):
                logged[at] = replace(logged[at], variants={**logged[at].variants, **task.variants})
            self._rewrite(replace(self.task_file, tasks=tuple(logged)))
        append_trials(self.path, self.task_file, trials)
        if self._peak and time.monotonic() > self._peak_time + _PEAK_EVERY_SECONDS:
            gflops, self._peak_time = round(self._peak.gflops(), 1), time.monotonic()
            if gflops > self.task_file.peak_gflops:
                self._rewrite(replace(self.task_file, peak_gflops=gflops))

    def _rewrite(self, task_file: TaskFile) -> None:
        assert self.path
        self.task_file, self._is_stale = task_file, False
        write_task_file(self.path, task_file)


class ContinuedLog(RunLog):
    """The newest one, or a fresh one if there is none."""

    def __init__(self, base: Path, progress: Progress, n_lines: int | None) -> None:
        super().__init__(base, progress, n_lines)
        self.path = self._newest()

    def _newest(self) -> Path | None:
        return newest_log(self._base)

    def read(self, fresh: TaskFile, variant_of: VariantOf = lambda *_: None) -> History:
        if not (self.path and self.path.stat().st_size):
            self._progress.note(
                f"There are no trials to continue from in {self._base}; starting afresh"
            )
            if self.path:  # a run was killed as it began
                write_task_file(self.path, fresh)
            return super().read(fresh)
        self._check_kind(self.path, fresh.target)
        history = read_history(self.path, self._n_lines, fresh.tasks, variant_of)
        logged = self.task_file = replace(
            history.task_file,
            sizes=fresh.sizes,
            quantization=fresh.quantization or history.task_file.quantization,
            arithmetic=fresh.arithmetic,
        )
        self._is_stale = history.is_inherited or history.task_file != logged
        has_threads = not logged.target.is_gpu
        if logged.target != fresh.target or (has_threads and logged.cores != fresh.cores):
            self._is_of_another_machine(
                f'{self.path}: was measured for "{logged.target}"'
                + f" on {logged.cores} threads" * has_threads
            )
        self._progress.note(
            f"Read {history.count} trials from {self.path}"
            + "; it is an earlier release's, so its schedules go to today's tasks"
            * (history.is_inherited and history.is_old)
        )
        return history

    def _check_kind(self, log: Path, target: Target) -> None:
        """A GPU's programs are no use to a CPU, and the reverse."""
        logged = read_task_file(path).target if (path := task_file_of(log)).exists() else target
        if logged.is_gpu != target.is_gpu:
            raise TensetError(
                f'{log}: was measured on a {"GPU" if logged.is_gpu else "CPU"}, for "{logged}"; '
                "give a --target of that kind, or name another --log-file"
            )

    def _is_of_another_machine(self, difference: str) -> None:
        flags = "--target" if self.task_file.target.is_gpu else "--target and --threads"
        raise TensetError(f"{difference}; give the same {flags}, or tune afresh")


class ReplayedLog(ContinuedLog):
    """The newest one with trials, whatever machine they are of."""

    def _newest(self) -> Path:
        if not (path := newest_log(self._base, needs_trials=True)):
            raise TensetError(
                f"{self._base}: no such log with trials in it; "
                "tune first, or name one with --log-file"
            )
        return path

    def _is_of_another_machine(self, difference: str) -> None:
        self._progress.note(f"{difference}; its programs may not be the best here")


def log_for(options: Options, progress: Progress) -> RunLog:
    kind = ReplayedLog if options.eval_only else ContinuedLog if options.continue_tuning else RunLog
    return kind(options.log, progress, options.n_lines)


def _numbered(base: Path) -> dict[int, Path]:
    """x.json is number 0; x.1.json, x.2.json and so on follow."""
    pattern = re.compile(rf"{re.escape(base.stem)}(?:\.([1-9]\d*))?{re.escape(base.suffix)}")
    matches = ((pattern.fullmatch(path.name), path) for path in base.parent.iterdir())
    return {int(match[1] or 0): path for match, path in matches if match}


def newest_log(base: Path, needs_trials: bool = False) -> Path | None:
    """A run that is stopped early leaves an empty log, which must not hide a good one."""
    logs = _numbered(base) if base.parent.is_dir() else {}
    logs = {number: log for number, log in logs.items() if not needs_trials or log.stat().st_size}
    return logs[max(logs)] if logs else None


def start_log(base: Path, task_file: TaskFile) -> Path:
    number = max(_numbered(base), default=-1)
    while True:
        number += 1
        log = base.with_name(f"{base.stem}.{number}{base.suffix}") if number else base
        try:
            log.touch(exist_ok=False)
        except FileExistsError:  # another run was quicker
            continue
        write_task_file(log, task_file)
        return log


@contextmanager
def _locked(log: Path) -> Iterator[None]:
    """Two runs would each write the task file without the other's variants, and repeat trials."""
    with log.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TensetError(
                f"{log}: another tune is writing to it; wait for that, or name another --log-file"
            ) from None
        yield
