"""Make a library from a network. `tenset tune` is this function with flags."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tenset.api.arguments import FileName, duration, file_errors, path_of, whole_number
from tenset.api.extents import parse_extent, parse_shape
from tenset.api.seam import strategy_for
from tenset.errors import TensetError
from tenset.frontend import zoo
from tenset.runtime.cores import MOST_THREADS, default_threads
from tenset.system.imports import import_quickly
from tenset.system.pool import started_early
from tenset.tuning.options import Options, Shapes
from tenset.tuning.progress import Event, Progress

if TYPE_CHECKING:
    import numpy as np
    import onnx
    import torch

    from tenset.tuning.result import Result
    from tenset.tuning.strategy import Strategy

    Example = FileName | np.ndarray | Mapping[str, np.ndarray]

Extent = int | range | str  # such as 8, range(1, 33) or "1..32"


def compile(
    network: "FileName | onnx.ModelProto | torch.nn.Module",
    example_inputs: Any = None,
    output: FileName | None = None,
    *,
    dynamic_shapes: Any = None,
    batch_size: Extent | None = None,
    input_shape: Mapping[str, Sequence[Extent] | str] | Sequence[Extent] | str | None = None,
    input_value: Mapping[str, float] | None = None,
    example_input: "Example | Sequence[Example] | None" = None,
    quantize: str | None = None,
    keep_float: str | Iterable[str] = (),
    target: str | None = None,
    targets: str | Iterable[str] = (),
    target_host: str | None = None,
    threads: int | None = None,
    n_trials: int | None = None,
    trials_per_task: int | None = None,
    time_budget: float | None = None,
    cost_model: str | None = None,
    load_model: FileName | None = None,
    transfer_tune: bool = False,
    num_measure_per_iter: int = 64,
    early_stopping: int = -1,
    search_type: str = "default",
    build_timeout: float = 10,
    run_timeout: float = 25,
    seed: int = 0,
    tuner: str | None = None,
    graph_tuner: str | None = None,
    rpc_tracker: str | None = None,
    rpc_key: str | None = None,
    log_file: FileName | None = None,
    load_log: FileName | Iterable[FileName] = (),
    continue_tuning: bool = False,
    eval_only: bool = False,
    n_lines: int | None = None,
    result_file: FileName | None = None,
    progress: Callable[[Event], object] | None = None,
) -> "Result":
    """Import, tune, check and time a network, and export it to `output` for `tenset.load`.

    Each argument is the flag of `tenset tune` with that name; times are in seconds. `progress` is
    called with an event for each line that `--verbose 2` would print. Nothing is printed.

    A PyTorch module needs `example_inputs`: a tensor, or the arguments of `forward` as a tuple or
    a dict. `dynamic_shapes` is as for `torch.export`. Any other network has neither, and its
    `output` may come second.
    """
    named = _network(network)
    if not _is_module(network):
        output = _output_without_module(example_inputs, output, dynamic_shapes)
    given = locals()
    given |= {name: {} for name in ("input_shape", "input_value") if given[name] is None}
    given |= {"example_input": []} if example_input is None else {}
    if not (progress is None or callable(progress)):
        raise TensetError("progress must be a function of one event, such as print")
    checked: dict[str, Any] = {}
    for names, check in _CHECKS.items():
        for name in names.split():
            value = given[name]
            is_left_out = value is None and _PARAMETERS[name].default is None
            checked[name] = None if is_left_out else check(name, value)
    with file_errors():
        options = Options(*named, **checked)
        told = Progress(progress) if progress else Progress()
        if not _is_module(network):
            return _tuned(options, told)
        from tenset.api.pytorch import export_module

        exported = export_module(network, example_inputs, dynamic_shapes, options, told)
        result = _tuned(exported.options, told)
        if result.output:
            exported.check_library(Path(result.output), told)
        return result


def _tuned(options: Options, progress: Progress) -> "Result":
    with _imported(options):
        from tenset.tuning.run_log import log_for
        from tenset.tuning.several_targets import tune_targets
        from tenset.tuning.tune import tune

        def strategy_of(own: Options) -> "Strategy":
            return strategy_for(own)(own, log_for(own, progress), progress)

        if options.targets:
            return tune_targets(options, strategy_of, progress)
        return tune(strategy_of(options))[0]


@contextmanager
def _imported(options: Options) -> Iterator[None]:
    """The first time, that takes a second, in which the first workers start on other cores."""
    is_slow = "tvm" not in sys.modules and not options.quantize
    is_slow &= not options.is_for_gpu  # whose workers are others
    builders = ["tenset.backend.kernel"] * min(default_threads(), 2)
    with started_early([*builders, "tenset.measure.timer"] * is_slow):
        import_quickly("tvm", "tenset.tuning.tune", only_compiler=True)
        yield


def _is_module(network: Any) -> bool:
    """Whoever has one has imported PyTorch, which takes seconds."""
    return isinstance(network, getattr(sys.modules.get("torch.nn"), "Module", ()))


def _output_without_module(second: Any, output: FileName | None, dynamic_shapes: Any) -> Any:
    is_output = output is None and isinstance(second, str | bytes | os.PathLike)
    if dynamic_shapes is not None or not (second is None or is_output):
        raise TensetError(
            "example_inputs and dynamic_shapes are for a torch.nn.Module (pip install "
            "'tenset[torch]'); any other network takes one output, example_input and input_shape"
        )
    return second if is_output else output


def _network(network: Any) -> "tuple[str, onnx.ModelProto | None]":
    if _is_module(network):  # its model comes once all arguments have been checked
        return type(getattr(network, "_orig_mod", network)).__name__, None
    if isinstance(network, str) and not zoo.is_file_name(network):
        name, *more = zoo.resolve(network)
        if more:
            raise TensetError(f"{network!r} is several networks; compile each by its own name")
        return name, None
    if isinstance(network, str | os.PathLike):
        name = str(path_of(network))
        return name if zoo.is_file_name(name) else f"./{name}", None
    import onnx

    if not isinstance(network, onnx.ModelProto):
        raise TensetError(
            f"a value of type {type(network).__name__} is no network; pass a path, "
            "an onnx.ModelProto, a torch.nn.Module, or the name of a built-in network"
        )
    return "model", network


def _shapes(what: str, value: Any) -> Shapes:
    named = value if isinstance(value, Mapping) else {"": value}
    with suppress(ValueError):  # the text is then refused below
        named = dict(
            _named_shape(name, shape) if isinstance(shape, str) else (name, shape)
            for name, shape in named.items()
        )
    if not all(isinstance(n, str) and isinstance(s, tuple | list) for n, s in named.items()):
        raise TensetError(
            f"{what} must be like (1, 128) or {{'ids': (1, range(1, 513))}}, not {value!r}"
        )
    size = partial(_extent, f"each size in {what}")
    return {name: tuple(map(size, shape)) for name, shape in named.items()}


def _named_shape(name: str, text: str) -> tuple[str, tuple[int | range, ...]]:
    own, shape = parse_shape(text)
    return name or own, shape


def _extent(what: str, value: Any) -> int | range:
    if isinstance(value, str):
        with suppress(ValueError):
            value = parse_extent(value)
    if not isinstance(value, range):
        return _count(what, value, least=0)
    if not value or value.start < 0 or value.step != 1:
        raise TensetError(f"{what} must be a range such as range(1, 33) or '1..32', not {value!r}")
    return value if value[0] < value[-1] else value[0]


def _values(what: str, value: Any) -> dict[str, float]:
    if isinstance(value, Mapping):
        plain = {name: x.item() if getattr(x, "size", 0) == 1 else x for name, x in value.items()}
        if all(isinstance(n, str) and isinstance(x, int | float) for n, x in plain.items()):
            return plain
    raise TensetError(f"{what} must be like {{'sr': 16000}}, not {value!r}")


def _examples(what: str, value: Any) -> list:
    from tenset.measure.reference import example_files

    given = [_example(what, each) for each in (value if isinstance(value, list) else [value])]
    with file_errors():
        return [
            x for each in given for x in (example_files(each) if isinstance(each, Path) else [each])
        ]


def _example(what: str, value: Any) -> Any:
    if isinstance(value, list | tuple | int | float):
        raise TensetError(
            f"{what} must be a path, one array, or a dict of arrays by name; or a list of those"
        )
    if isinstance(value, Mapping):
        return value
    return {"arr_0": value} if hasattr(value, "__array__") else path_of(value)  # as in a .npz


def _count(what: str, value: Any, least: int = 1, most: int = 10**18) -> int:
    """Up to what the command line takes. True would pass for 1."""
    return whole_number(what, str(value) if isinstance(value, bool) else value, least, most)


def _truth(what: str, value: Any) -> bool:
    if value not in (True, False):
        raise TensetError(f"{what} must be True or False, not {value!r}")
    return bool(value)


def _text(what: str, value: Any) -> str:
    choices = CHOICES.get(what)
    if not isinstance(value, str) or (choices and value not in choices):
        wanted = f"one of {', '.join(choices)}" if choices else "a string"
        raise TensetError(f"{what} must be {wanted}, not {value!r}")
    return value


def _texts(what: str, value: Any) -> list[str]:
    is_many = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    return [_text(f"each name in {what}", each) for each in (value if is_many else [value])]


def _paths(_: str, value: Any) -> list:
    is_many = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    return [*map(path_of, value if is_many else [value])]


_PARAMETERS = inspect.signature(compile).parameters
CHOICES = {
    "quantize": ("int8", "int4"),
    "search_type": ("default", "random"),
    "tuner": ("xgb", "xgb-rank", "xgb-reg", "ga", "random", "gridsearch"),
    "graph_tuner": ("dp", "pbqp"),
}
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "output load_model log_file result_file": lambda _, value: path_of(value),
    "batch_size": _extent,
    "threads": partial(_count, most=MOST_THREADS),
    "trials_per_task num_measure_per_iter n_lines": _count,
    "n_trials seed": partial(_count, least=0),
    "early_stopping": partial(_count, least=-1),
    "time_budget build_timeout run_timeout": duration,
    "target target_host cost_model search_type tuner graph_tuner rpc_tracker rpc_key": _text,
    "transfer_tune continue_tuning eval_only": _truth,
    "input_shape": _shapes,
    "input_value": _values,
    "example_input": _examples,
    "quantize": _text,
    "keep_float targets": _texts,
    "load_log": _paths,
}
