"""`tenset tune`: tune a network, check it, time it and export it."""

import argparse
import json
import math
import statistics
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tenset.cli.elsewhere import add_rpc_arguments, rpc_servers
from tenset.cli.values import at_least, named_shape, seconds
from tenset.errors import TensetError
from tenset.frontend import zoo
from tenset.system.files import check_writable, writing
from tenset.system.imports import import_without_torch

if TYPE_CHECKING:
    from tenset.cli.tune_display import Display
    from tenset.learning.models.cost_model import CostModel
    from tenset.measure.remote.servers import Servers
    from tenset.tuning.tune import Options, Outcome

_DEFAULT_TRIALS = 200
_FROZEN = "-no-update"
_RESULT_COLUMNS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("network").add_argument
    add("--network", required=True, help="an ONNX file, a built-in network, or 'all' of those")
    add("--batch-size", type=at_least(1), metavar="N", help="built-in networks default to 1")
    add(
        "--input-shape",
        type=named_shape,
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=SHAPE",
        help="fix an input's shape, such as x=1,3,224,224",
    )
    add(
        "--example-input",
        type=Path,
        metavar="FILE",
        help=".npz or .npy to check the outputs on (default: random inputs)",
    )
    add("--output", type=Path, metavar="FILE", help="export the network as a library, model.so")

    add = parser.add_argument_group("machine").add_argument
    add("--target", help='such as "llvm -mcpu=skylake-avx512" (default: this CPU)')
    add("--target-host", help="TenSet's flag; on a CPU the target is its own host")
    add(
        "--threads",
        type=at_least(1),
        metavar="N",
        help="default: the least of physical cores, affinity and cgroup quota",
    )

    add = parser.add_argument_group("search").add_argument
    add(
        "--n-trials",
        type=at_least(0),
        metavar="N",
        help=f"programs to measure; 0 trusts the cost model (default: {_DEFAULT_TRIALS}, or as "
        "many as --time-budget allows)",
    )
    add(
        "--trials-per-task",
        type=at_least(1),
        metavar="N",
        help="the most for any one task; with it, --n-trials has no default",
    )
    add("--time-budget", type=seconds, metavar="TIME", help="for the whole command, such as 2m")
    add(
        "--cost-model",
        metavar="NAME",
        help="xgb, mlp, lgbm or module:Class, which learn as they go; NAME-no-update, which does "
        "not; or random (default: xgb-no-update, or the kind in --load-model, without updates)",
    )
    add(
        "--load-model",
        type=Path,
        metavar="FILE",
        help="for NAME-no-update the default is ./NAME.pkl, and for xgb else the shipped model",
    )
    add(
        "--transfer-tune",
        action="store_true",
        help="adapt a trained model to this machine, from when half of the tasks have trials",
    )
    add(
        "--num-measure-per-iter",
        type=at_least(1),
        default=64,
        metavar="N",
        help="the largest batch (default: 64)",
    )
    add(
        "--early-stopping",
        type=at_least(-1),
        default=-1,
        metavar="N",
        help="leave a task after this many trials without a gain (default: -1, never)",
    )
    add(
        "--search-type",
        choices=("default", "random"),
        default="default",
        help="random also tries mixes of close rivals in the whole network",
    )
    add("--build-timeout", type=seconds, default=10, metavar="TIME", help="default: 10s")
    add("--run-timeout", type=seconds, default=25, metavar="TIME", help="default: 25s")
    add("--seed", type=at_least(0), default=0, metavar="N", help="default: 0")

    add = parser.add_argument_group("templates").add_argument
    add(
        "--tuner",
        choices=("xgb", "xgb-rank", "xgb-reg", "ga", "random", "gridsearch"),
        help="search AutoTVM-style templates for conv2d, dense and batch matmul, not sketches",
    )
    add(
        "--graph-tuner",
        choices=("dp", "pbqp"),
        help="then choose layouts for the whole network (default: each kernel's own best)",
    )

    add_rpc_arguments(parser)

    add = parser.add_argument_group("log").add_argument
    add(
        "--log-file",
        type=Path,
        metavar="FILE",
        help="default: NETWORK-B1-llvm.json; if it exists, a fresh run takes the next number",
    )
    add(
        "--load-log",
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="start from the best programs of these logs, tenset's, Ansor's or AutoTVM's",
    )
    add("--continue-tuning", action="store_true", help="go on with the newest log up to --n-trials")
    add("--eval-only", action="store_true", help="build the newest log's winners, without a search")
    add("--n-lines", type=at_least(1), metavar="N", help="read only the log's first N records")
    add(
        "--result-file",
        type=Path,
        default=Path("results.tsv"),
        metavar="FILE",
        help="append the measured latency here (default: results.tsv)",
    )
    add(
        "--verbose",
        type=at_least(0),
        default=1,
        const=2,
        nargs="?",
        metavar="LEVEL",
        help="0: the result alone, 1: progress (default), 2: every trial",
    )


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from tenset.cli.tune_display import Display

    started = time.monotonic()
    names = (
        [arguments.network]
        if zoo.is_file_name(arguments.network)
        else zoo.resolve(arguments.network)
    )
    _check_flags(arguments, names)
    results = {}
    for name in names:
        with (
            Display(arguments.verbose) as display,
            rpc_servers(arguments, arguments.target, display.note) as servers,
        ):
            model = _cost_model(arguments, display)
            options = _options(arguments, name, started, servers)
            outcome = _tune(options, model, display)
            results[name] = _report(options, outcome, display)
        if samples := list(outcome.finished.samples):
            _append_result(arguments.result_file, name, _batch_size(arguments), samples)
        started = time.monotonic()
    return results[names[0]] if len(names) == 1 else {"networks": results}


def _check_flags(arguments: argparse.Namespace, names: list[str]) -> None:
    if len(names) > 1 and (
        arguments.output or arguments.log_file or arguments.input_shape or arguments.example_input
    ):
        raise TensetError(
            "--output, --log-file, --input-shape and --example-input are for one "
            "network; name one instead of 'all'"
        )
    if zoo.is_file_name(names[0]) and not Path(names[0]).exists():
        raise TensetError(f"{names[0]}: no such file; name an ONNX file or a built-in network")
    if arguments.eval_only and arguments.continue_tuning:
        raise TensetError("--eval-only does not search, and --continue-tuning does; give only one")
    if arguments.n_lines and not (arguments.eval_only or arguments.continue_tuning):
        raise TensetError(
            "--n-lines limits a log that is read; add --eval-only or --continue-tuning"
        )
    if arguments.load_log and (arguments.eval_only or arguments.n_trials == 0):
        raise TensetError(
            "--load-log measures its programs again; leave out --eval-only and --n-trials 0"
        )
    if arguments.graph_tuner and not (arguments.tuner or arguments.eval_only):
        raise TensetError("--graph-tuner chooses among templates' configs; add --tuner xgb")
    if arguments.tuner and arguments.search_type == "random":
        raise TensetError("--search-type random mixes sketches; with --tuner, use --graph-tuner")
    if arguments.rpc_tracker and arguments.search_type == "random":
        raise TensetError(
            "--search-type random times its mixes here; leave it out with --rpc-tracker"
        )
    if _model_kind(arguments) == "random" and (arguments.load_model or arguments.transfer_tune):
        raise TensetError(
            "--cost-model random uses no model; leave out --load-model and --transfer-tune"
        )
    files = [
        Path(names[0]),
        arguments.load_model,
        arguments.example_input,
        arguments.output,
        arguments.log_file,
        arguments.result_file,
        *{Path(name) for name in arguments.load_log} - {arguments.log_file},
    ]
    paths = [path.resolve() for path in files[not zoo.is_file_name(names[0]) :] if path]
    if twice := [path for path in paths if paths.count(path) > 1]:
        raise TensetError(f"{twice[0]}: is named by two flags; give each a file of its own")
    if not arguments.result_file.is_char_device():
        _check_result_file(arguments.result_file)


def _check_result_file(path: Path) -> None:
    from tenset.records.record import first_line

    check_writable(path)
    if (line := first_line(path)) and line.count(b"\t") != _RESULT_COLUMNS - 1:
        raise TensetError(f"{path}: exists, and is no table of results; name another --result-file")


def _batch_size(arguments: argparse.Namespace) -> int:
    return arguments.batch_size or next((shape[0] for _, shape in arguments.input_shape), 1)


def _options(
    arguments: argparse.Namespace, name: str, started: float, servers: "Servers | None"
) -> "Options":
    from tenset.records.folders import find_logs

    import_without_torch("tvm")
    from tenset.backend.targets import architecture_of, resolve_target
    from tenset.runtime.cores import default_threads
    from tenset.tuning.search_loop import Budget, Learning
    from tenset.tuning.tune import Options

    target = servers.target if servers else resolve_target(arguments.target)
    if arguments.target_host and architecture_of(resolve_target(arguments.target_host)) != (
        architecture_of(target)
    ):
        raise TensetError("--target-host names another architecture than --target; leave it out")
    trials = arguments.n_trials
    if trials is None:
        trials = math.inf if arguments.time_budget or arguments.trials_per_task else _DEFAULT_TRIALS
    budget = Budget(
        trials,
        arguments.num_measure_per_iter,
        arguments.early_stopping if arguments.early_stopping > 0 else math.inf,
        started + (arguments.time_budget or math.inf),
        arguments.trials_per_task or math.inf,
    )
    log = arguments.log_file or Path(f"{Path(name).stem}-B{_batch_size(arguments)}-llvm.json")
    return Options(
        network=name,
        batch_size=arguments.batch_size,
        input_shapes=dict(arguments.input_shape),
        example_input=arguments.example_input,
        target=target,
        threads=arguments.threads or (servers.cores if servers else default_threads()),
        seed=arguments.seed,
        budget=budget,
        learning=Learning(_updates(arguments), arguments.transfer_tune),
        tries_mixes=arguments.search_type == "random",
        tuner=arguments.tuner,
        graph_tuner=arguments.graph_tuner,
        build_timeout=arguments.build_timeout,
        run_timeout=arguments.run_timeout,
        log=log,
        loaded_logs=find_logs(arguments.load_log) if arguments.load_log else [],
        n_lines=arguments.n_lines,
        eval_only=arguments.eval_only,
        resumes=arguments.continue_tuning,
        output=arguments.output,
        servers=servers,
    )


def _model_kind(arguments: argparse.Namespace) -> str | None:
    """None leaves it to --load-model."""
    if arguments.cost_model is None:
        return None if arguments.load_model else "xgb"
    return arguments.cost_model.removesuffix(_FROZEN)


def _updates(arguments: argparse.Namespace) -> bool:
    return arguments.cost_model == _model_kind(arguments) not in (None, "random")


def _cost_model(arguments: argparse.Namespace, display: "Display") -> "CostModel":
    from tenset.learning.features.lists import LOOP_NEST
    from tenset.learning.models.table import file_of, load_model_of, new_model, shipped_model_path

    kind, path, updates = _model_kind(arguments), arguments.load_model, _updates(arguments)
    usual = file_of(kind or "xgb")
    if kind and not path and (kind == "random" or (updates and not arguments.transfer_tune)):
        model, origin = new_model(kind, arguments.seed), f"{kind}, from nothing"
    elif kind == "xgb" and not path and not usual.exists():
        model = load_model_of(shipped_model_path(), kind)
        origin = "the shipped model, trained on the shipped records"
    elif not path and not usual.exists():
        raise TensetError(
            f"{usual}: no such file; make it with 'tenset train --models {kind}', "
            "or name one with --load-model"
        )
    else:
        model, origin = load_model_of(path or usual, kind), str(path or usual)
    model.require(LOOP_NEST)
    if updates or arguments.transfer_tune:
        model.check_trainable()
    display.note(f"Cost model: {origin}" + "; it learns as it goes" * updates)
    return model


def _tune(options: "Options", model: "CostModel", display: "Display") -> "Outcome":
    from tenset.tuning.tune import tune

    try:
        return tune(options, model, display)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(
            "interrupted; add --continue-tuning to go on from the log"
        ) from None


def _report(options: "Options", outcome: "Outcome", display: "Display") -> dict[str, Any]:
    from tenset.cli.tune_display import estimated_seconds
    from tenset.runtime.cores import runnable_threads
    from tenset.tuning.kernel_log import kernel_log_of

    rows, layouts = outcome.rows, outcome.layouts
    estimate = estimated_seconds(rows) + layouts.transform_seconds
    kernel_log = outcome.log and kernel_log_of(outcome.log)
    kernel_log = kernel_log if kernel_log and kernel_log.exists() else None
    tuned, trials = sum(math.isfinite(r.latency_seconds) for r in rows), outcome.trials
    display.final_table(rows)
    for name in outcome.generic_tasks:
        display.say(f"No sketch rule fits {name}; it is only made parallel and vectorized")
    display.say(
        f"Tasks tuned: {tuned} of {len(rows)}, trials: {trials}, "
        f"search: {outcome.search_seconds:.0f} s"
    )
    if tuned < len(rows):
        is_limited = math.isfinite(options.budget.deadline) and trials < options.budget.trials
        display.say(
            "The cost model alone chose the programs of the tasks that are not tuned"
            + "; --time-budget left no time to measure them"
            * (is_limited and not options.eval_only)
        )
    if layouts.transforms:
        display.say(
            f"Layout transforms: {layouts.transforms}, in {layouts.transform_seconds * 1e3:.3f} ms"
        )
    if math.isfinite(estimate):
        display.say(f"Estimated latency: {estimate * 1e3:.3f} ms")
    finished = outcome.finished
    ours, theirs = (
        statistics.median(each) * 1e3 if each else None
        for each in (finished.samples, finished.reference_samples)
    )
    running = runnable_threads(options.threads)
    threads = f"{options.threads} threads" + f", {running} at a time" * (running < options.threads)
    if ours and theirs:
        verdict = "SLOWER than ONNX Runtime" if ours > theirs else "faster than ONNX Runtime"
        display.say(
            f"Measured latency: {ours:.3f} ms on {threads}; {verdict} "
            f"({ours / theirs:.2f} times its {theirs:.3f} ms)"
        )
    elif ours and not options.servers:
        display.say(f"Measured latency: {ours:.3f} ms on {threads}")
    elif ours:
        model = options.target.option("model")
        display.say(
            f"Measured latency: {ours:.3f} ms on {options.threads} threads of "
            f"the RPC server, {model}"
        )
    else:
        display.say(
            "This CPU cannot run the target's code, so nothing was timed. What was checked is "
            + (
                "the library, under QEMU"
                if finished.is_emulated
                else "the same schedules, built for this host"
            )
        )
    error, reference, unchecked = finished.comparison
    if finished.noise:
        display.say(finished.noise)
    if error is not None:
        subject = "The other outputs" if unchecked else "Outputs"
        display.say(f"{subject} match {reference} within {error:.1e} of the largest value")
    if unchecked:
        display.say(finished.comparison.gap)
    for name, path in (("Kernel", kernel_log), ("Graph", layouts.graph_log)):
        if path:
            display.say(f"{name} log: {path}")
    if options.output:
        display.say(f"Wrote {options.output}")
    if (overrun := time.monotonic() - options.budget.deadline) > 1:
        display.say(f"Building and checking took {overrun:.0f} s more than --time-budget")
    return {
        "tasks": len(rows),
        "tuned_tasks": tuned,
        "trials": trials,
        "generic_tasks": outcome.generic_tasks,
        "loaded_tasks": outcome.loaded_tasks,
        "search_seconds": outcome.search_seconds,
        "estimated_latency_ms": estimate * 1e3 if math.isfinite(estimate) else None,
        "latency_ms": ours,
        "onnxruntime_latency_ms": theirs,
        "noisy": bool(finished.noise),
        "max_relative_error": error,
        "reference": reference,
        "unchecked_outputs": unchecked,
        "threads": options.threads,
        "log_file": outcome.log and str(outcome.log),
        "output": options.output and str(options.output),
        "tuner": options.tuner and options.tuner.removesuffix("-rank"),
        "graph_tuner": layouts.solver,
        "kernel_log": kernel_log and str(kernel_log),
        "graph_log": layouts.graph_log and str(layouts.graph_log),
    }


def _append_result(path: Path, network: str, batch_size: int, samples: list[float]) -> None:
    """One line in TenSet's columns."""
    name = " ".join(Path(network).stem.split())
    costs = json.dumps({"costs": [round(sample, 7) for sample in samples[:100]]})
    with writing(path), path.open("a", encoding="utf-8", errors="surrogateescape") as file:
        print(
            "llvm",
            "cpu",
            "network",
            f"{name}.B{batch_size}",
            "ours",
            "default",
            costs,
            f"{time.time():.0f}",
            sep="\t",
            file=file,
        )
