"""Time and peak memory of make-dataset and train on a TenSet folder of a given size.

The public records are repeated as other machines, compressed. make-dataset runs twice, the second
time after a few logs have grown. Each figure is saved to FOLDER/scale.json as soon as it is known.
"""

import argparse
import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import zstandard
from commands import run_tenset
from public_records import SHARED, unpack

GROWN_LOGS = 3


def build(shared: Path, folder: Path, records: int) -> list[Path]:
    """Whole logs, until there are that many records. Returns them."""
    logs: list[Path] = []
    with tempfile.TemporaryDirectory(dir=folder) as name:
        public = unpack(shared, Path(name))
        Path(name, "dataset", "network_info").rename(folder / "dataset" / "network_info")
        packed = [
            (log.name, text.count(b"\n"), zstandard.compress(text))
            for log in public
            if (text := log.read_bytes())
        ]
    while records > 0:
        machine, position = divmod(len(logs), len(packed))
        name, lines, content = packed[position]
        logs.append(folder / "dataset" / "measure_records" / f"machine-{machine}" / f"{name}.zst")
        logs[-1].parent.mkdir(parents=True, exist_ok=True)
        logs[-1].write_bytes(content)
        records -= lines
    return logs


def grow(log: Path) -> None:
    text = zstandard.decompress(log.read_bytes())
    log.write_bytes(zstandard.compress(text + text.splitlines(keepends=True)[0]))


def written_bytes(folder: Path) -> int:
    """Of the datasets, models and temporary files."""
    total = 0
    for path in (*folder.glob("*.pkl"), *folder.glob(".tenset-scratch-*/*")):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def measure(folder: Path, *words: str) -> dict:
    sizes = [0]
    run = run_tenset(folder, *words, watch=lambda: sizes.append(written_bytes(folder)))
    result = run.result
    records = result.get("records") or result["train_records"] + result["test_records"]
    return {
        "records": records,
        "seconds": round(run.seconds, 1),
        "ms_a_record": round(1e3 * run.seconds / records, 4),
        "cpu_ms_a_record": round(1e3 * run.cpu_seconds / records, 4),
        "peak_memory_gb": round(run.memory_bytes / 1e9, 2),
        "peak_disk_gb": round(max(sizes) / 1e9, 2),
        "result": result,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder, which keeps only the figures")
    parser.add_argument("--records", type=int, default=2_000_000)
    parser.add_argument("--shared", type=Path, default=SHARED, help="holds public/")
    arguments = parser.parse_args()
    folder, figures = arguments.folder, {}
    if folder.exists():
        parser.error(f"{folder} exists; name a new folder")
    (folder / "dataset").mkdir(parents=True)

    def report(title: str, *words: str) -> None:
        figures[title] = measure(folder, *words)
        (folder / "scale.json").write_text(json.dumps(figures, indent=2) + "\n")
        print(title, json.dumps(figures[title]), flush=True)

    try:
        logs = build(arguments.shared, folder, arguments.records)
        make = "make-dataset", "--min-sample-size", "1"
        measure(folder, *make, "--sample-in-files", "1")  # the featurizer compiles once
        (folder / "dataset.pkl").unlink()
        report("make-dataset", *make)
        for log in logs[:GROWN_LOGS]:
            grow(log)
        report("make-dataset again", *make)
        report("train", "train")
    finally:
        shutil.rmtree(folder / "dataset")
        (folder / "dataset.pkl").unlink(missing_ok=True)


if __name__ == "__main__":
    main()
