"""Fuzz one reader with atheris: python fuzz/run.py records|pickle|tasks SECONDS

An input that fails is saved in the current folder as crash-*, timeout-* or oom-*.
"""

import argparse
import random
import re
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tenset"]):
    from readers import READERS, SAMPLES

_VALUE = re.compile(rb'"[^"\\]{0,40}"|-?\d+(?:\.\d+)?|true|false|null|\[[^][]{0,60}\]')
_ODD_VALUES = [
    b"0",
    b"-1",
    b"1e308",
    b"9" * 30,
    b"true",
    b"null",
    b"[]",
    b"{}",
    b'""',
    b'"\\ud800"',
]


def _is_number(value: bytes) -> bool:
    return value.strip(b'"-').isdigit()  # TVM's JSON quotes the numbers of its nodes


def _mutator(keeps_length: bool):
    """Random bytes rarely leave JSON readable, so most mutations swap one value for another."""

    def mutate(data: bytes, max_size: int, seed: int) -> bytes:
        generator, values = random.Random(seed), list(_VALUE.finditer(data))
        if not values or generator.random() < 0.3:
            return atheris.Mutate(data, max_size)
        old = generator.choice(values)
        alike = [value[0] for value in values if _is_number(value[0]) == _is_number(old[0])]
        choices = _ODD_VALUES if generator.random() < 0.3 else alike
        if keeps_length:  # a pickle states each text's length
            choices = [new.ljust(len(old[0])) for new in choices if len(new) <= len(old[0])]
        return (data[: old.start()] + generator.choice(choices or [old[0]]) + data[old.end() :])[
            :max_size
        ]

    return mutate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reader", choices=READERS)
    parser.add_argument("seconds", type=int)
    arguments = parser.parse_args()
    reader = READERS[arguments.reader]
    # libFuzzer exits without Python's clean-up, so each run reuses the folder of the one before.
    folder = Path(tempfile.gettempdir(), f"tenset-fuzz-{arguments.reader}")
    corpus, path = folder / "corpus", folder / f"input{reader.suffix}"
    corpus.mkdir(parents=True, exist_ok=True)
    for sample in SAMPLES.glob(f"*{reader.suffix}"):
        (corpus / sample.name).write_bytes(sample.read_bytes())

    def check(data: bytes) -> None:
        path.unlink(missing_ok=True)  # rewriting in place waits for the disk
        path.write_bytes(data)
        reader.check(path)

    flags = [f"-max_total_time={arguments.seconds}", "-timeout=20", "-print_final_stats=1"]
    mutator = _mutator(keeps_length=arguments.reader == "pickle")
    atheris.Setup([sys.argv[0], *flags, str(corpus)], check, custom_mutator=mutator)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
