"""Compile a network for Skylake-AVX512 without measuring, and read its disassembly (needs objdump).

A product loop is an innermost loop with FMAs that no padding, transform or epilogue shares: it
stores nothing outside the stack. It spills if a vector goes to or comes from the stack inside it.
An indexed read does not count: it walks an operand's scratch buffer, whereas a spill slot is fixed.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple


class Disassembly(NamedTuple):
    fmas: int
    zmm_fmas: int
    product_loops: int
    spilling_loops: int


def _is_spill(instruction: str) -> bool:
    is_indexed_read = "(%rsp," in instruction and not instruction.endswith(")")
    return "mm" in instruction and "%rsp" in instruction and not is_indexed_read


def read_disassembly(library: Path) -> Disassembly:
    listing = subprocess.run(
        ["objdump", "-d", "--no-show-raw-insn", "-j", ".text", library],
        check=True,
        capture_output=True,
        text=True,
    ).stdout
    code = [
        (int(address, 16), text)
        for address, text in re.findall(r"^ *([0-9a-f]+):\t(.*)$", listing, re.MULTILINE)
    ]
    line_of = {address: line for line, (address, _) in enumerate(code)}
    fmas = [text for _, text in code if re.match(r"vfn?m(add|sub)", text)]
    loops = []
    for line, (_, text) in enumerate(code):
        jump = re.match(r"j\w+ +([0-9a-f]+)", text)
        first = line_of.get(int(jump[1], 16), line) if jump else line
        body = [text for _, text in code[first:line]]
        if any(text.startswith("vfmadd") for text in body) and not any(
            re.match(r"j|ret|vmov\w+ +%[xyz]mm\d+,(?!.*%rsp).*\)$", t) for t in body
        ):
            loops.append(body)
    spilling = [body for body in loops if any(map(_is_spill, body))]
    return Disassembly(len(fmas), sum("zmm" in text for text in fmas), len(loops), len(spilling))


def compile_for_skylake(network: str, folder: Path) -> Path:
    subprocess.run(
        [
            sys.executable,
            "-m",
            "tenset",
            "tune",
            "--network",
            network,
            "--n-trials",
            "0",
            "--target",
            "llvm -mcpu=skylake-avx512",
            "--output",
            "model.so",
            "--verbose",
            "0",
        ],
        cwd=folder,
        check=True,
    )
    return folder / "model.so"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", nargs="?", default="resnet_50")
    with tempfile.TemporaryDirectory() as name:
        found = read_disassembly(compile_for_skylake(parser.parse_args().network, Path(name)))
    print(
        f"{found.zmm_fmas / found.fmas:.1%} of {found.fmas} FMAs use zmm registers; "
        f"{found.spilling_loops} of {found.product_loops} product loops spill"
    )
