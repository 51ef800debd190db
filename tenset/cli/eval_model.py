"""tenset eval-model: score a cost model on whole networks."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from tenset.cli.flags import TENSETS_MACHINE, add_file, add_list, add_truth
from tenset.cli.make_dataset import shown_pipeline
from tenset.cli.printing import print_passed_over, print_skipped
from tenset.cli.train import print_metrics
from tenset.errors import TensetError
from tenset.system.files import check_replaceable, replacing

if TYPE_CHECKING:
    from tenset.learning.models.network_scores import NetworkScore


def add_arguments(parser: argparse.ArgumentParser) -> None:
    help = "files of train (default: xgb.pkl, or NAME.pkl for each --cost-model)"
    add_list(parser, "--model-file", "FILE", help, type=Path)
    help = "the models' kinds; a module:Class must be named here, as no file gets code imported"
    add_list(parser, "--cost-model", "NAME", help)
    help = "write an HTML page that compares the models (default: models.html)"
    add_file(parser, "--report", help, nargs="?", const="models.html")
    help = "(default: every network that has records under dataset/)"
    add_list(parser, "--network --log-file-network", "NAME", help)
    help = f'the machine, where there are several (default: "llvm -model={TENSETS_MACHINE}")'
    parser.add_argument("--target", default="llvm", help=help)
    help = "rank the records of this log, in place of those under dataset/measure_records"
    parser.add_argument("--log-file", metavar="LOG", help=help)
    add_truth(
        parser, "--combine", "also give train's metrics, over all the networks' tasks together"
    )


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from tenset.learning.dataset.selection import Selection, TaskSet, zoo_name
    from tenset.learning.features.lists import LOOP_NEST
    from tenset.learning.models.network_scores import (
        metrics_of_tasks,
        score_network,
        score_tasks,
        usual_shapes,
    )
    from tenset.learning.models.table import file_of, load_model
    from tenset.records.catalog import catalog_for
    from tenset.records.databases import databases_among
    from tenset.records.folders import find_logs

    usual = list(map(file_of, arguments.cost_model or ["xgb"]))
    models = {
        str(path): load_model(path, arguments.cost_model) for path in arguments.model_file or usual
    }
    for model in models.values():
        model.require(LOOP_NEST)
    if absent_kinds := set(arguments.cost_model) - {model.name for model in models.values()}:
        raise TensetError(
            f"{', '.join(models)}: no {min(absent_kinds)} among these models; "
            "add its file to --model-file, or leave it out of --cost-model"
        )
    source = arguments.log_file or _machine_folder(arguments.target)
    logs = find_logs([source])
    if databases_among(logs):
        raise TensetError(
            f"{source}: a MetaSchedule database names no network; to score a model on it, "
            "run 'tenset make-dataset' and 'tenset train --split-scheme by_task'"
        )
    if page := arguments.report:
        check_replaceable(page, "page")
    catalog = catalog_for(logs)
    catalog.infers = False  # a task that no file has belongs to no network
    networks = usual_shapes(catalog.networks)
    if not networks:
        raise TensetError(
            catalog.problems[0]
            if catalog.problems
            else f"{source}: no network's task file was found; put TenSet's in "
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
        evaluation = score_tasks(list(models.values()), pipeline.chunks(logs))
    tables = [
        {network.name: score for network in chosen if (score := score_network(network, scored))}
        for scored in evaluation.scored
    ]
    scores = tables[0]
    if not scores or set(named) - set(scores):
        absent = min(set(named) - set(scores), default="any network")
        raise TensetError(
            f"{source}: has no successful record of {absent}; "
            "add its logs, or name a network that was measured there"
        )

    print_passed_over(catalog)
    print_skipped(pipeline.skipped)
    results: dict[str, dict[str, Any]] = {}
    for file, table, scored in zip(models, tables, evaluation.scored, strict=True):
        print(f"\n{file}: {models[file].description}")
        _print_scores(table)
        results[file] = {
            "networks": {
                name: {"top1": score.top1, "top5": score.top5, "top10": score.top10}
                for name, score in table.items()
            }
        }
        if arguments.combine:
            metrics = metrics_of_tasks(scored.values())
            print_metrics({models[file].name: metrics})
            results[file]["combined"] = metrics._asdict()
    if page:
        from tenset.report.models_page import models_page

        with replacing(page) as draft:
            draft.write_bytes(models_page(models, chosen, evaluation))
        print(f"Wrote {page}")
    return next(iter(results.values())) | {"models": results, "report": page and str(page)}


def _print_scores(scores: Mapping[str, "NetworkScore"]) -> None:
    width = max(map(len, [*scores, "network"]))
    print(f"{'network':<{width}}   top-1   top-5  top-10   tasks with records")
    for name, (top1, top5, top10, measured, tasks) in scores.items():
        print(f"{name:<{width}}  {top1:.4f}  {top5:.4f}  {top10:.4f}   {measured} of {tasks}")
    if len(scores) > 1:
        top1, top5, top10, *_ = map(fmean, zip(*scores.values(), strict=True))
        print(f"{'mean':<{width}}  {top1:.4f}  {top5:.4f}  {top10:.4f}")


def _machine_folder(text: str) -> Path:
    from tenset.program.target import parse_target
    from tenset.records.folders import MEASURE_RECORDS, folder_of_target, machine_folders

    target = parse_target(text)
    if not MEASURE_RECORDS.is_dir():
        raise TensetError(
            f"{MEASURE_RECORDS}: no such folder; run eval-model in the folder that "
            "holds TenSet's dataset folder, or name a log with --log-file"
        )
    folders = machine_folders()
    if target.kind == "llvm" and not target.option("model") and TENSETS_MACHINE in folders:
        print(f"Reading {folders[TENSETS_MACHINE]}.")
        return folders[TENSETS_MACHINE]
    return folder_of_target(target) if folders else MEASURE_RECORDS
