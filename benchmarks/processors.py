"""Check tenset/program/processors.py: against this machine, and against LLVM's scheduling models.

Each cell is the table's figure, and in brackets the other. The first needs a C compiler.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from tenset.backend.targets import host_target
from tenset.program.machine import machine_of
from tenset.program.processors import PROCESSORS, Processor
from tenset.runtime.cores import default_threads

_ARM = "aarch64", 16, "fmla v0.4s,v1.4s,v2.4s\nldr q0,[x0]\nstr q0,[x0]"
_X86 = "vfmadd231ps %R1,%R2,%R3\nvmovaps (%rax),%R1\nvmovaps %R1,(%rax)"


def rates(processor: Processor, vector_bytes: int) -> dict[str, float]:
    pipes, turns = processor.pipes, max(vector_bytes / processor.pipes.width_bytes, 1)
    per_cycle = {
        name: getattr(pipes, name) / turns for name in ("multiply_adds", "loads", "stores")
    }
    return per_cycle | {"latency_cycles": pipes.latency_cycles}


def print_host() -> None:
    machine = machine_of(host_target(), 1)
    processor, width = machine.processor, 4 * machine.lanes
    _, l2_bytes, l3_bytes = processor.caches
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_suffix(".c"), Path(folder, "processors")
        flags = "-O2", "-march=native", "-ffp-contract=fast", "-pthread", f"-DWIDTH={width}"
        subprocess.run(["cc", *flags, source, "-o", program], check=True)
        sizes = l2_bytes * 3 // 8, max(l3_bytes // 4, 2 * l2_bytes), max(8 * l3_bytes, 256 << 20)
        lines = subprocess.check_output(
            [program, *map(str, (*sizes, default_threads()))], text=True
        )
    table = {"gigahertz": processor.gigahertz} | rates(processor, width) | processor.rates._asdict()
    print(f"This machine, as {processor.name}:")
    for name, value in map(str.split, lines.splitlines()):
        print(f"  {name}: {table.get(name, '-')} ({float(value):.2f})")
    for level, nbytes in enumerate(processor.caches):
        path = Path(f"/sys/devices/system/cpu/cpu0/cache/index{level + (level > 0)}/size")
        found = path.read_text().strip() if path.exists() else "-"
        print(f"  L{level + 1}: {nbytes >> 10}K ({found})")


def print_models(mca: str) -> None:
    print("\n| CPU | multiply-adds | loads | stores | latency |\n|---|--:|--:|--:|--:|")
    for processor in dict.fromkeys(PROCESSORS.values()):
        if processor.name.startswith(("cortex", "neoverse")):
            triple, width, text = _ARM
        else:
            width = (
                4 * machine_of(host_target().with_options(mcpu=processor.name, mattr=""), 1).lanes
            )
            triple, text = "x86_64", _X86.replace("R", "zmm" if width == 64 else "ymm")
        command = [mca, f"-mtriple={triple}", f"-mcpu={processor.name}", "--json"]
        report = json.loads(subprocess.check_output(command, input=text, text=True))
        found = report["CodeRegions"][0]["InstructionInfoView"]["InstructionList"]
        theirs = [*(1 / each["RThroughput"] for each in found), found[0]["Latency"]]
        pairs = zip(rates(processor, width).values(), theirs, strict=True)
        print(f"| {processor.name} |", *(f"{ours:g} ({other:.2g}) |" for ours, other in pairs))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", metavar="PROGRAM", help="llvm-mca, of LLVM 20 or later")
    arguments = parser.parse_args()
    print_host()
    if arguments.mca:
        print_models(arguments.mca)
