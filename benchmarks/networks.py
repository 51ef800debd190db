"""Tune and export each network with the defaults, then time it in turns with ONNX Runtime.

Results are saved in FOLDER as they come, and a second run measures only what is missing.
`real_exports.py` makes the three ONNX files of the published table.
"""

import argparse
import contextlib
import json
import shlex
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tenset.networks import zoo

TENSET = [sys.executable, "-m", "tenset"]


def measure(words: list[str], folder: Path) -> dict:
    """`words` are the network, and then any flags for tune."""
    start, peak_bytes = time.perf_counter(), 0
    command = [*TENSET, "tune", "--network", *words, "--output", "model.so", "--json"]
    with (
        (folder / "tune.txt").open("a") as progress,
        psutil.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=progress) as process,
    ):
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in family))
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(0.5)
        output = process.stdout.read()
    if not output:
        sys.exit(f"tuning {words[0]} failed; see {folder / 'tune.txt'}")
    result = {
        "tune": json.loads(output),
        "seconds": time.perf_counter() - start,
        "bytes": peak_bytes,
    }
    bench = subprocess.run(
        [*TENSET, "bench", "model.so", "--against", words[0], "--json"],
        cwd=folder,
        check=True,
        capture_output=True,
    )
    (folder / "model.so").unlink()
    return result | {"bench": json.loads(bench.stdout)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "networks",
        nargs="*",
        default=zoo.NAMES,
        help="default: the zoo; each may "
        'carry flags, as in "/exports/minilm.onnx --input-shape input_ids=1,128"',
    )
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    saved = arguments.folder / "results.jsonl"
    saved.touch()
    results = dict(map(json.loads, saved.read_text().splitlines()))
    print("| network | tasks | command | memory | tenset | ONNX Runtime | ratio | error |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for network in arguments.networks:
        words = shlex.split(network)
        if network not in results:
            results[network] = measure(words, arguments.folder)
            with saved.open("a") as file:
                print(json.dumps([network, results[network]]), file=file)
        result, bench = results[network], results[network]["bench"]
        print(
            f"| {Path(words[0]).name} | {result['tune']['tasks']} | {result['seconds']:.0f} s "
            f"| {result['bytes'] / 1e9:.1f} GB | {bench['median_ms']:.1f} ms "
            f"| {bench['onnxruntime']['median_ms']:.1f} ms | {bench['ratio']:.2f} "
            f"| {bench['max_relative_error']:.0e} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
