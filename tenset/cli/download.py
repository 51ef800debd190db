"""tenset download: fetch and unpack TenSet's dataset."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tenset.cli.flags import add_file
from tenset.cli.progress import Show
from tenset.errors import TensetError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", choices=["cpu", "gpu"], help="the records of which machines")
    add_file(parser, "--archive", "unpack this zip file, and fetch nothing")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from tenset.records.download.folder import FOLDERS, claimed, is_unpacked, link_dataset
    from tenset.records.folders import DATASET, MEASURE_RECORDS

    folder = FOLDERS[arguments.kind]
    if arguments.archive and not arguments.archive.is_file():
        raise TensetError(f"{arguments.archive}: is not a file; give --archive TenSet's zip file")
    with claimed(folder):
        if is_unpacked(folder):
            print(f"{folder} is already here, and stays as it is; move it away to unpack afresh.")
        else:
            _fetch_and_unpack(arguments.kind, arguments.archive, folder)
    if linked := link_dataset(folder):
        print(f"{DATASET} links to {folder}.")
    else:
        print(
            f"{DATASET} is in use, and stays as it is. Move it away and run this again, "
            f"or name the records with --logs {folder / MEASURE_RECORDS.name}."
        )
    return {"folder": str(folder), "linked": linked}


def _fetch_and_unpack(kind: str, given: Path | None, folder: Path) -> None:
    from tenset.records.download.archive import unpack
    from tenset.records.download.drive import archive_of, fetch

    archive = given or archive_of(kind)
    if not archive.exists():
        print(f"Fetching {archive} from Google Drive.", flush=True)
        with _progress_bar("Fetching") as progress:
            fetch(kind, progress)
    with _progress_bar("Unpacking") as progress:
        unpack(archive, folder.name, progress)
    print(f"Unpacked {archive} to {folder}. The archive is no longer needed.")


@contextmanager
def _progress_bar(title: str) -> Iterator[Show]:
    from tqdm import tqdm

    interval = 0.1 if sys.stderr.isatty() else 5
    with tqdm(
        desc=title, unit="B", unit_scale=True, leave=False, delay=interval, mininterval=interval
    ) as bar:

        def progress(done_bytes: int, total_bytes: int | None) -> None:
            bar.total = total_bytes
            bar.update(done_bytes - bar.n)

        yield progress
