"""Pack a folder that checks and times tenset's libraries and CUDA kernels on a machine without TVM.

    python benchmarks/kit.py FOLDER      here
    python FOLDER/run.py                 there, with NumPy, and a C compiler or nvcc

docs/kit.md says what it measures.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

from kit_parts.folder import pack
from kit_parts.gpu_networks import GpuWish

from tenset import TensetError
from tenset.frontend import zoo
from tenset.program.gpus import GPUS
from tenset.system.imports import claim_process

TARGETS = {
    "avx2": "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell",
    "avx512": "llvm -mtriple=x86_64-linux-gnu -mcpu=skylake-avx512",
    "neon": "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="a new one")
    add = partial(parser.add_argument, nargs="+")
    add(
        "--networks",
        default=["resnet_50", "mobilenet_v2", "bert_base"],
        metavar="NAME",
        help="built-in ones (default: %(default)s)",
    )
    add(
        "--targets",
        nargs="*",
        default=["avx2", "avx512"],
        metavar="TARGET",
        help=f"{', '.join(TARGETS)}, or tune's --target; none for a GPU alone "
        "(default: %(default)s)",
    )
    add(
        "--cores",
        type=int,
        default=[1, 4, 16, 64],
        metavar="N",
        help="build a library for each count, and always for 1 (default: %(default)s)",
    )
    parser.add_argument(
        "--gpu",
        default="sm_90",
        choices=GPUS,
        metavar="ARCH",
        help="to choose programs for (default: %(default)s)",
    )
    parser.add_argument(
        "--candidates",
        type=int,
        default=12,
        metavar="N",
        help="of each task on a GPU; 0 leaves its networks out (default: %(default)s)",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the inputs")
    given = parser.parse_args()
    if min(given.cores) < 1 or min(given.seed, given.candidates) < 0:
        parser.error("--cores must be at least 1, and --seed and --candidates at least 0")
    claim_process()
    try:
        names = [name for word in given.networks for name in zoo.resolve(word)]
        size_bytes = pack(
            given.folder,
            {name: partial(zoo.build, name) for name in names},
            {word: TARGETS.get(word, word) for word in given.targets},
            sorted({1, *given.cores}),
            given.seed,
            partial(print, file=sys.stderr, flush=True),
            gpu=GpuWish(given.gpu, given.candidates) if given.candidates else None,
        )
    except TensetError as error:
        sys.exit(str(error))
    print(f"Wrote {given.folder}, of {size_bytes / 1e6:.1f} MB; copy it, and run its run.py")


if __name__ == "__main__":
    main()
