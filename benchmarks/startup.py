"""The time of `tenset --help`, in turns with a Python that does nothing."""

import statistics
import subprocess
import sys
import time

COMMANDS = (["-c", "pass"], ["-m", "tenset", "--help"], ["-m", "tenset", "tune", "--help"])


def seconds_of(words: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


if __name__ == "__main__":
    turns = [[seconds_of(words) for words in COMMANDS] for _ in range(21)]
    medians = [statistics.median(times) for times in zip(*turns, strict=True)]
    for words, seconds in zip(COMMANDS, medians, strict=True):
        print(
            f"python {' '.join(words)}: {seconds:.3f} s, {seconds / medians[0]:.1f} times the first"
        )
