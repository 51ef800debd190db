"""tenset eval-model: score a cost model on whole networks."""

import argparse
from pathlib import Path
from typing import Any

from tenset.cli.make_dataset import print_passed_over, shown_pipeline
from tenset.errors import TensetError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model-file",
        type=Path,
        default=Path("xgb.pkl"),
        metavar="FILE",
        help="a file of train (default: xgb.pkl)",
    )
    add(
        "--network",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="(default: every network that has records under dataset/)",
    )
    add(
        "--target",
        default="llvm",
        help='the machine, where there are several, such as "llvm -model=platinum-8272"',
    )


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from tenset.dataset.selection import Selection, TaskSet, zoo_name
    from tenset.machine.target import parse_target
    from tenset.models.network_scores import score_network, score_tasks, usual_shapes
    from tenset.models.table import load_model
    from tenset.records.catalog import catalog_for
    from tenset.records.folders import MEASURE_RECORDS, find_logs, folder_of_target, machine_folders

    model = load_model(arguments.model_file)
    target = parse_target(arguments.target)
    if not MEASURE_RECORDS.is_dir():
        raise TensetError(
            f"{MEASURE_RECORDS}: no such folder; run eval-model in the folder that "
            "holds TenSet's dataset folder"
        )
    folder = folder_of_target(target) if machine_folders() else MEASURE_RECORDS
    logs = find_logs([folder])
    catalog = catalog_for(logs)
    networks = usual_shapes(catalog.networks)
    if not networks:
        raise TensetError(
            catalog.problems[0]
            if catalog.problems
            else f"{folder}: no network's task file was found; put TenSet's in "
            "dataset/network_info, or tune's beside its log"
        )
    named = [
        name if name in networks else zoo_name(name) for name in arguments.network if name != "all"
    ]
    if unknown := [name for name in named if name not in networks]:
        raise TensetError(
            f"dataset: has no task file of {unknown[0]!r}; choose from {', '.join(networks)}"
        )
    chosen = [networks[name] for name in named or networks]
    with shown_pipeline(catalog, Selection(within=TaskSet(chosen))) as pipeline:
        logs = list(filter(pipeline.reader.has_selected_task, logs))
        scored = score_tasks(model, pipeline.chunks(logs))
    scores = {
        network.name: score for network in chosen if (score := score_network(network, scored))
    }
    if not scores or set(named) - set(scores):
        absent = min(set(named) - set(scores), default="any network")
        raise TensetError(
            f"{folder}: has no successful record of {absent}; "
            "add its logs, or name a network that was measured there"
        )

    print_passed_over(catalog, pipeline.skipped)
    width = max(map(len, [*scores, "network"]))
    print(f"{'network':<{width}}   top-1   top-5   tasks with records")
    for name, score in scores.items():
        print(
            f"{name:<{width}}  {score.top1:.4f}  {score.top5:.4f}   "
            f"{score.measured_tasks} of {score.tasks}"
        )
    return {
        "networks": {
            name: {"top1": score.top1, "top5": score.top5} for name, score in scores.items()
        }
    }
