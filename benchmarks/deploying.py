"""What a deployed model costs, beside ONNX Runtime.

    pip install -e '.[benchmarks]'
    python -m benchmarks.deploying FOLDER [--only PART ...]

Files, libraries and each part's lines are kept in FOLDER, so a run resumes. Delete one to make it
again.
"""

import argparse
from pathlib import Path

from benchmarks.deployed.clients import clients
from benchmarks.deployed.files import Files
from benchmarks.deployed.processes import install, memory, pages, start
from benchmarks.deployed.serving import callers, targets
from benchmarks.deployed.soak import soak
from benchmarks.published_models.libraries import apart
from tenset.system.files import replacing

PARTS = {x.__name__: x for x in (install, start, memory, pages, callers, targets, clients, soak)}


def _lines(part: str, files: Files) -> str:
    return "".join(f"{line}\n" for line in PARTS[part](files))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--n-trials", type=int, help="for each library (default: tenset's)")
    given = parser.parse_args()
    files = Files(given.folder, given.n_trials)
    for part in given.only:
        if not (saved := given.folder / f"{part}.txt").exists():
            with replacing(saved) as draft:
                draft.write_text(apart(_lines, part, files))
        print(saved.read_text(), end="", flush=True)


if __name__ == "__main__":
    main()
