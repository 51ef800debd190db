"""tenset eval-model: score a cost model on whole networks."""

import argparse
from collections.abc import Mapping, Sequence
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
    from tenset.learning.models.metrics import ScoredTask
    from tenset.learning.models.network_scores import Evaluation, NetworkScore
    from tenset.records.catalog import NetworkTasks

_ANALYTICAL = "analytical"  # which needs no file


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
        calls_of,
        metrics_of_tasks,
        score_network,
        score_tasks,
        usual_shapes,
    )
    from tenset.learning.models.table import file_of, load_model, new_model
    from tenset.records.catalog import catalog_for
    from tenset.records.databases import databases_among
    from tenset.records.folders import find_logs

    kinds = arguments.cost_model or ["xgb"]
    paths = arguments.model_file or [file_of(kind) for kind in kinds if kind != _ANALYTICAL]
    models = {str(path): load_model(path, arguments.cost_model) for path in paths}
    if _ANALYTICAL in set(kinds) - {model.name for model in models.values()}:
        models[_ANALYTICAL] = new_model(_ANALYTICAL)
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
        print(f"\n{file}: {models[file].description.removeprefix(f'{file}, ')}")
        calls = {x.name: calls_of(x, scored) for x in chosen if x.name in table}
        results[file] = _report_scores(table, calls, scored)
        if arguments.combine:
            metrics = metrics_of_tasks(scored.values())
            print_metrics({models[file].name: metrics})
            results[file]["combined"] = metrics._asdict()
    ceiling = _report_ceiling(chosen, evaluation)
    if page:
        from tenset.report.models_page import models_page

        print(f"Finding the features that matter, for {page}", flush=True)
        with replacing(page) as draft:
            draft.write_bytes(models_page(models, chosen, evaluation))
        print(f"Wrote {page}")
    return next(iter(results.values())) | {
        "models": results,
        "noise_ceiling": ceiling,
        "report": page and str(page),
    }


def _report_scores(
    scores: Mapping[str, "NetworkScore"],
    calls: Mapping[str, Mapping[str, int]],
    scored: Mapping[str, "ScoredTask"],
) -> dict[str, Any]:
    from tenset.learning.models.network_scores import TOPS
    from tenset.learning.models.uncertainty import interval

    def reported(title: str, names: Sequence[str], remark: str) -> dict[str, Any]:
        values = {f"top{k}": fmean(scores[x][at] for x in names) for at, k in enumerate(TOPS)}
        ends = {f"top{k}": interval([calls[x] for x in names], scored, k) for k in TOPS}
        cells = "".join(f"  {value:.4f}" for value in values.values())
        spans = "".join(f"  {low:.3f}-{high:.3f}" for low, high in ends.values())
        print(f"{title:<{width}}{cells}   {remark:<18}{spans}")
        return values | {"intervals": {key: list(each) for key, each in ends.items()}}

    width = max(map(len, [*scores, "network"]))
    print(
        f"{'network':<{width}}   top-1   top-5  top-10   tasks with records  95% intervals of each"
    )
    networks = {
        x: reported(x, [x], f"{own.measured_tasks} of {own.tasks}") for x, own in scores.items()
    }
    mean = reported("mean", [*scores], "") if len(scores) > 1 else next(iter(networks.values()))
    return {"networks": networks, "mean": mean}


def _report_ceiling(
    networks: Sequence["NetworkTasks"], evaluation: "Evaluation"
) -> dict[str, Any] | None:
    import numpy as np

    from tenset.learning.models.network_scores import TOPS, metrics_of_tasks, score_network
    from tenset.learning.models.uncertainty import noise_of, perfectly_scored

    if not len(noise := noise_of(evaluation.repeats)):
        print("\nToo few programs were measured twice to tell the noise, so there is no ceiling.")
        return None
    draws = perfectly_scored(evaluation.scored[0], noise)
    scores = [own[:3] for draw in draws for x in networks if (own := score_network(x, draw))]
    tops = dict(zip((f"top{k}" for k in TOPS), np.mean(scores, axis=0).tolist(), strict=True))
    pairs = metrics_of_tasks(draws[0].values()).pairwise_accuracy
    difference = float(np.expm1(np.median(np.abs(noise)) * np.sqrt(2)))
    print(
        f"\n{len(noise):,} programs were measured twice, and typically differ by {difference:.1%}."
        "\nNoise ceiling, the mean score of a perfect model: "
        + ", ".join(f"top-{k} {value:.4f}" for k, value in zip(TOPS, tops.values(), strict=True))
        + (f", pairwise accuracy {pairs:.4f}" if pairs else "")
    )
    return tops | {
        "pairwise_accuracy": pairs,
        "programs": len(noise),
        "median_difference": difference,
    }


def _machine_folder(text: str) -> Path:
    from tenset.program.target import parse_target
    from tenset.records.folders import MEASURE_RECORDS, folder_of_target, machine_folders

    target = parse_target(text)
    if not MEASURE_RECORDS.is_dir():
        raise TensetError(
            f"{MEASURE_RECORDS}: no such folder; run eval-model in the folder that "
            "holds TenSet's dataset folder, or name a log of tune with --log-file"
        )
    folders = machine_folders()
    if target.kind == "llvm" and not target.option("model") and TENSETS_MACHINE in folders:
        print(f"Reading {folders[TENSETS_MACHINE]}.")
        return folders[TENSETS_MACHINE]
    return folder_of_target(target) if folders else MEASURE_RECORDS
