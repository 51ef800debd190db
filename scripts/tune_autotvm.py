#!/usr/bin/env python3
"""TLCBench's AutoTVM script, as `tenset tune --tuner xgb --graph-tuner dp`.

It goes on from the logs that are there. Any other flag goes to `tenset tune`, such as
--trials-per-task, which is 1000 here.
"""

import argparse
import sys
from pathlib import Path

from tenset.cli import main

NETWORKS = ("resnet-50", "mobilenet_v2", "bert")


def tune_all() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--network", choices=(*NETWORKS, "all"), default="all", help="default: all")
    parser.add_argument("--target", help='such as "llvm -mcpu=core-avx2" (default: this CPU)')
    parser.add_argument(
        "--logdir", type=Path, default=Path("tuning_logs"), help="default: %(default)s"
    )
    parser.add_argument("--thread", default="1", help="the threads to tune for (default: 1)")
    parser.add_argument("--inputname", default="data", help="unused: each network has one input")
    arguments, others = parser.parse_known_args()
    try:
        arguments.logdir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        print(f"{arguments.logdir}: {error.strerror}; name another --logdir", file=sys.stderr)
        return 1
    for network in NETWORKS if arguments.network == "all" else [arguments.network]:
        flags = {
            "--network": network,
            "--target": arguments.target,
            "--threads": arguments.thread,
            "--tuner": "xgb",
            "--trials-per-task": 1000,
            "--graph-tuner": None if network == "bert" else "dp",
            "--log-file": arguments.logdir / f"autotvm_cpu_{network}.json",
        }
        words = [f"{flag}={value}" for flag, value in flags.items() if value]
        resume = ["--continue-tuning"] * ("--eval-only" not in others)
        if status := main(["tune", *words, *resume, *others]):
            return status
    return 0


if __name__ == "__main__":
    raise SystemExit(tune_all())
