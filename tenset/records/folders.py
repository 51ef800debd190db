"""Find logs and task files: by name, in folders, by pattern, and in TenSet's layout."""

import glob
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from tenset.errors import TensetError
from tenset.program.target import Target
from tenset.records.compression import uncompressed_name
from tenset.records.task_file import SUFFIX

DATASET = Path("dataset")
NETWORK_INFO = DATASET / "network_info"
TO_MEASURE_PROGRAMS = DATASET / "to_measure_programs"
MEASURE_RECORDS = DATASET / "measure_records"
SHIPPED_RECORDS = Path(__file__).parents[1] / "shipped" / "records"


def _is_log(path: Path) -> bool:
    return uncompressed_name(path).suffix in (".json", ".jsonl", ".log")


def _is_task_file(path: Path) -> bool:
    return uncompressed_name(path).suffix == SUFFIX or path.name.endswith(("task.pkl", "tasks.pkl"))


def _matches(name: str) -> list[Path]:
    """Brackets are first taken as they stand, because TenSet's names are full of them."""
    name = os.path.expanduser(name)  # noqa: PTH111
    if name and os.path.exists(name):  # noqa: PTH110
        return [Path(name)]
    for pattern in (name.replace("[", "[[]"), name):
        if found := glob.glob(pattern, recursive=True):  # noqa: PTH207
            return [Path(path) for path in sorted(found)]
    raise TensetError(f"{name}: no such file or folder; check the name")


def _files_under(folder: Path) -> list[Path]:
    """Follows links, as people link machines' folders, but visits each folder once."""
    files, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        seen.add(Path(parent).resolve())
        folders[:] = [
            name
            for name in sorted(folders)
            if not name.startswith(".") and Path(parent, name).resolve() not in seen
        ]
        files += [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
    return files


def distinct(paths: Iterable[Path]) -> list[Path]:
    return list({path.resolve(): path for path in paths}.values())


def _expand(names: Iterable[str | Path], belongs: Callable[[Path], bool]) -> list[Path]:
    return distinct(
        file
        for name in names
        for path in _matches(str(name))
        for file in (filter(belongs, _files_under(path)) if path.is_dir() else [path])
    )


def find_logs(names: Sequence[str | Path]) -> list[Path]:
    """Task files are left out, as a pattern such as `logs/*` takes them in too."""
    files = _expand(names, _is_log)
    logs = [path for path in files if not _is_task_file(path)]
    if files and not logs:
        raise TensetError(f"{files[0]}: is a task file, not a log; name the log of its records")
    if not logs:
        raise TensetError(
            f"{names[0]}: has no logs; name files of auto_scheduler's records, "
            "or folders in which they end in .json, .jsonl or .log"
        )
    return logs


def find_task_files(names: Sequence[str]) -> list[Path]:
    files = _expand(names, _is_task_file)
    if names and not files:
        raise TensetError(
            f"{names[0]}: has no task files; name TenSet's network_info folder, "
            f"a .task.pkl file or a {SUFFIX} file"
        )
    return files


def task_files_near(logs: Iterable[Path]) -> list[Path]:
    """Those in a `network_info` above the logs or in ./dataset, and pickles beside the logs."""
    beside = dict.fromkeys(
        parent for log in logs for parent in (log.absolute().parent, log.resolve().parent)
    )
    above = [parent for folder in beside for parent in (folder, *folder.parents[:3])]
    folders = distinct([*beside, *(parent / NETWORK_INFO.name for parent in (*above, DATASET))])
    return distinct(
        path
        for folder in folders
        for path in sorted(folder.glob("*" if folder.name == NETWORK_INFO.name else "*.pkl"))
        if _is_task_file(path) and not path.name.startswith(".")
    )


def machine_folder_of(log: Path) -> str:
    """The name of the folder under `measure_records` that holds the log, if any."""
    for path in (log.absolute(), log.resolve()):
        for folder in path.parents:
            if folder.parent.name == MEASURE_RECORDS.name and folder.name != "..":
                return folder.name
    return ""


def machine_folders() -> dict[str, Path]:
    return {
        path.name: path
        for path in sorted(MEASURE_RECORDS.iterdir())
        if path.is_dir() and not path.name.startswith(".")
    }


def folder_of_target(target: Target) -> Path:
    """By the target's -model, which may be left out where there is one machine."""
    folders, model = machine_folders(), target.option("model")
    if not model and len(folders) == 1:
        return next(iter(folders.values()))
    if model not in folders:
        cause = "has several machines" if folders else "has no machine's folder"
        cause = f"has no machine {model!r}" if model else cause
        raise TensetError(
            f'{MEASURE_RECORDS}: {cause}; pick one with --target "llvm -model=NAME"'
            + f", where NAME is one of {', '.join(folders)}" * bool(folders)
        )
    return folders[model]
