"""Fetch one of TenSet's archives from Google Drive."""

import zipfile
from pathlib import Path

import gdown
import requests
from gdown.exceptions import DownloadError, FileURLRetrievalError

from tenset.errors import TensetError
from tenset.records.download.archive import Progress, check_free_space
from tenset.system.files import writing

DRIVE_IDS = {"cpu": "1JQwGEe8jCpuhZPnUxO0Sb1CJJ06uevy6", "gpu": "1jqHbmvXUrLPDCIqJIaPee_atsPc0ZFFK"}
RETRIES = 3
TIMEOUT_SECONDS = 30


def archive_of(kind: str) -> Path:
    return Path(f"dataset_{kind}_v3.3.zip")


def fetch(kind: str, progress: Progress) -> None:
    """gdown appends to a `.part` file, and gives it the archive's name only when it is whole."""
    archive = archive_of(kind)
    by_hand = (
        f"save https://drive.google.com/file/d/{DRIVE_IDS[kind]}/view from a signed-in browser "
        f"and run 'tenset download {kind} --archive FILE'"
    )
    refused = TensetError(
        f"{archive}: Google Drive refuses it, most likely because the file is over its download "
        f"quota; try again in 24 hours, or {by_hand}"
    )

    def received(done_bytes: int, total_bytes: int | None) -> None:
        if total_bytes:
            check_free_space(archive, total_bytes - done_bytes, "the rest of the download")
        progress(done_bytes, total_bytes)

    try:
        with writing(archive):
            gdown.download(
                id=DRIVE_IDS[kind],
                output=str(archive),
                quiet=True,
                use_cookies=False,  # they can hold the user's Google session
                resume=True,
                progress=received,
                timeout=TIMEOUT_SECONDS,
                retries=RETRIES,
            )
    except (FileURLRetrievalError, requests.HTTPError) as error:
        raise refused from error
    except (DownloadError, requests.RequestException) as error:
        parts = [path for path in Path().glob(f"{archive}*.part") if path.stat().st_size]
        if parts:
            raise TensetError(
                f"{archive}: the download stopped part way; run the command again to resume it, "
                f"delete {' and '.join(map(str, parts))} to start afresh, or {by_hand}"
            ) from error
        raise TensetError(
            f"{archive}: Google Drive cannot be reached; check the connection and HTTPS_PROXY, "
            f"or on another machine {by_hand}"
        ) from error
    if not zipfile.is_zipfile(archive):
        archive.unlink()  # a page of excuses, which the next run would take for the archive
        raise refused
