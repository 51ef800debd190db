"""A PyTorch module as an ONNX model, by PyTorch's own exporter, and held to the module's answers.

`tune` holds a library to ONNX Runtime, which cannot show what the export got wrong. So the module
runs here, at the example's sizes and at others. Only `compile` imports this, if it is given one.
"""

import inspect
import io
import logging
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from torch.utils import _pytree as pytree  # how torch.export flattens inputs and outputs

from tenset.backend.wheel import library_in
from tenset.errors import TensetError
from tenset.frontend.ports import dtype_name
from tenset.frontend.tensor import MAX_ELEMENTS
from tenset.measure.reference import CannotLoad, open_reference, relative_error
from tenset.measure.tolerance import tolerance_for
from tenset.runtime.library import load
from tenset.tuning.options import Options, Shapes
from tenset.tuning.progress import Progress

_OLDEST_TORCH = "2.9"  # as in the extra
_NUDGE = 2e-5  # as for a library whose rounding grows
_LARGEST_GAP = 4096  # PyTorch also assumes that no size is the largest integer
_EXPORT_ADVICE = "try another release of PyTorch, or pass an ONNX model of your own"
_OR_FORWARD = "or change where forward depends on that size, as len(x) does"

Arrays = dict[str, np.ndarray]  # by input
Dims = dict[int, Any]  # by axis: a torch.export.Dim, a label, a fixed size or None
_Constant = int | float | str | torch.dtype | torch.device | None


@dataclass(frozen=True)
class _Call:
    """The arguments of `forward`. Its tensors are the inputs, and all else is compiled in."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    names: tuple[str, ...]  # of the tensors

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return dict(zip(self.names, _tensors((self.args, self.kwargs)), strict=True))

    @property
    def arrays(self) -> Arrays:
        return {name: _array(tensor) for name, tensor in self.tensors.items()}

    def holding(self, tensors: Iterable[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        left = iter(tensors)
        return pytree.tree_map_only(torch.Tensor, lambda _: next(left), (self.args, self.kwargs))

    def mapped(self, change: Callable[[str, Any], Any] = lambda _, x: x) -> "_Call":
        """Of copies: a module may write to its inputs, and the exporter takes a tensor that is
        given twice for one input."""
        changed = (change(name, x.detach()) for name, x in self.tensors.items())
        copies = (x.clone(memory_format=torch.contiguous_format) for x in changed)
        return _Call(*self.holding(copies), self.names)

    def near(self, shapes: Shapes, wish: Callable[[int], int] = lambda size: size) -> "_Call":
        """Each size becomes its `wish`, or the next allowed. Values are cut off or repeated."""

        def resized(name: str, x: torch.Tensor) -> torch.Tensor:
            for axis, allowed in enumerate(shapes.get(name, ())):
                own, sizes = x.shape[axis], _as_range(allowed)
                size = sizes[min(bisect_left(sizes, wish(own)), len(sizes) - 1)]
                if own:
                    x = x.index_select(axis, torch.arange(size, device=x.device) % own)
                else:
                    x = x.new_zeros((*x.shape[:axis], size, *x.shape[axis + 1 :]))
            return x

        return self.mapped(resized)


class _Answer(NamedTuple):
    inputs: Arrays
    outputs: list[np.ndarray]
    tolerance: float


@dataclass(frozen=True)
class Exported:
    options: Options  # with the model, its ranges and an example
    answers: Sequence[_Answer]  # the module's

    def check_library(self, path: Path, progress: Progress) -> None:
        """A library that fails is removed."""
        if self.options.quantize or not self.answers:  # a quantized one is meant to differ
            return
        try:
            with library_in(path) as file:
                library = load(file)
        except TensetError:  # it is for another machine
            return
        errors = []
        for inputs, expected, tolerance in self.answers:
            actual = library(*(inputs[port.name] for port in library.inputs))
            errors.append(relative_error(actual if len(expected) > 1 else [actual], expected))
            if errors[-1] > 2 * tolerance:  # the export and the library have one each
                path.unlink()
                raise TensetError(
                    f"{path}: differs from the module by {errors[-1]:.1e} of the largest value at "
                    f"{_sizes(inputs)}, and was removed; try another seed"
                )
        progress.say(f"{path} matches the module, within {max(errors):.1e} of the largest value")


class _Flat(torch.nn.Module):
    """Tensors in and out. The exporter fails at some other arguments and results."""

    def __init__(self, module: torch.nn.Module, call: _Call) -> None:
        super().__init__()
        self.module, self._call = module, call

    def forward(self, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        args, kwargs = self._call.holding(tensors)
        return tuple(_tensors(self.module(*args, **kwargs)))


def export_module(
    module: torch.nn.Module,
    example_inputs: Any,
    dynamic_shapes: Any,
    options: Options,
    progress: Progress,
) -> Exported:
    name = options.network
    _require_exporter(name)
    if isinstance(module, torch.jit.ScriptModule):
        raise TensetError(
            f"{name}: PyTorch's exporter takes no TorchScript; pass the module itself"
        )
    module = getattr(module, "_orig_mod", module)  # inside torch.compile's wrapper
    given = traced = _call_of(module, example_inputs, name)
    asked = _asked_shapes(given, options)
    if dynamic_shapes is None:
        given = given.near(asked)
        traced = given.near(asked, lambda size: max(size, 2))  # PyTorch would fix a 0 or a 1
        dims = {key: _dims_of_ranges(asked.get(key, ())) for key in given.names}
    else:
        dims = _given_dims(module, given, dynamic_shapes, name)
    progress.note(f"Exporting {name} with PyTorch {torch.__version__}")
    with _evaluating(module):
        program = _export(module, traced, dims, name)
        shapes = _narrowed(_exported_shapes(program.exported_program, dims, name), asked, options)
        given = given.near(shapes)
        others = [traced.near(shapes, wish) for wish in _wishes(program.exported_program)]
        options = replace(options, model=program.model_proto, input_shape=shapes, batch_size=None)
        answers = _checked_answers(module, given, others, options, progress)
    examples = options.example_input or [given.arrays]
    return Exported(replace(options, example_input=examples), answers)


def _require_exporter(name: str) -> None:
    fix = "run: pip install 'tenset[torch]'"
    if torch.__version__ < _OLDEST_TORCH:  # it compares as a version
        raise TensetError(
            f"{name}: exporting needs torch {_OLDEST_TORCH}, not {torch.__version__}; {fix}"
        )
    try:
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise TensetError(
            f"{name}: exporting needs onnxscript, which is not installed; {fix}"
        ) from error


def _call_of(module: torch.nn.Module, example_inputs: Any, name: str) -> _Call:
    """Inputs take the names and the order of `forward`'s parameters."""
    if isinstance(example_inputs, torch.Tensor):
        example_inputs = (example_inputs,)
    is_named = isinstance(example_inputs, Mapping)
    args = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else ()
    kwargs = dict(example_inputs) if is_named else {}
    leaves = pytree.tree_leaves((args, kwargs))
    if not _tensors(leaves) or not all(isinstance(x, torch.Tensor | _Constant) for x in leaves):
        raise TensetError(
            f"{name}: example_inputs must be a torch.Tensor, or forward's arguments in a tuple or "
            "a dict, made of tensors, numbers and text; as in compile(module, (x,), 'model.so')"
        )
    bound = _bound(module, args, kwargs, name)
    return _Call(args, bound if is_named else {}, tuple(_tensor_names(bound)))


def _bound(module: torch.nn.Module, args: tuple, kwargs: dict, name: str) -> dict[str, Any]:
    with _as_one_line(f"{name}: forward does not take example_inputs", "change them"):
        bound = inspect.signature(module.forward).bind(*args, **kwargs).arguments
    return {key: kwargs[key] for key in (*bound, *kwargs) if key in kwargs} or dict(bound)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _tensor_names(tree: Any) -> list[str]:
    """{"past": [k, v]} has past_0 and past_1."""
    return [
        "_".join(str(key).strip(".[]'") for key in path)
        for path, leaf in pytree.tree_flatten_with_path(tree)[0]
        if isinstance(leaf, torch.Tensor)
    ]


def _output_names(outputs: Any, call: _Call) -> list[str]:
    """A dict's keys or a named tuple's fields, and else output, or output_0 and so on."""
    return [
        name if name[:1].isalpha() and name not in call.names else f"output_{name}".rstrip("_")
        for name in _tensor_names(outputs)
    ]


def _array(x: torch.Tensor) -> np.ndarray:
    x = x.detach().cpu()
    if x.dtype == torch.bfloat16:  # which NumPy lacks
        bfloat16 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
        return x.view(torch.int16).numpy().view(bfloat16).copy()
    return x.numpy().copy()


def _as_range(size: int | range) -> range:
    return size if isinstance(size, range) else range(size, size + 1)


def _sizes(inputs: Arrays) -> str:
    return " ".join(f"{name}={','.join(map(str, x.shape))}" for name, x in inputs.items())


def _asked_shapes(call: _Call, options: Options) -> Shapes:
    """A module has no labels that tie its inputs' sizes. So an input that `input_shape` leaves out
    follows one that it names, along each axis where their examples are of one size."""
    own = {name: tuple(x.shape) for name, x in call.tensors.items()}
    asked, first = {}, call.names[0]
    for name, shape in options.input_shape.items():
        name = name or (first if len(own) == 1 else "")
        if name not in own:
            raise TensetError(
                f"{options.network}: input_shape must be a dict with keys among "
                f"{', '.join(map(repr, own))}"
            )
        if len(shape) != len(own[name]):
            raise TensetError(
                f"{options.network}: input {name!r} has {len(own[name])} axes in example_inputs, "
                f"and {len(shape)} in input_shape; change one of them"
            )
        asked[name] = shape
    followed = {
        (axis, own[name][axis]): size
        for name, shape in reversed(asked.items())
        for axis, size in enumerate(shape)
    }
    if options.batch_size is not None:
        batch = next((shape[0] for shape in own.values() if shape), None)
        if (
            batch is None
            or followed.setdefault((0, batch), options.batch_size) != options.batch_size
        ):
            raise TensetError(f"{options.network}: batch_size fits no input; leave it out")
    return {
        name: asked.get(name) or tuple(followed.get(key, key[1]) for key in enumerate(shape))
        for name, shape in own.items()
        if name in asked or any(key in followed for key in enumerate(shape))
    }


def _dims_of_ranges(shape: Sequence[int | range]) -> Dims:
    """PyTorch may narrow or fix these, and `_narrowed` then says to what."""
    return {i: torch.export.Dim.AUTO for i, size in enumerate(shape) if isinstance(size, range)}


def _given_dims(
    module: torch.nn.Module, call: _Call, dynamic_shapes: Any, name: str
) -> dict[str, Dims]:
    """`dynamic_shapes` is nested as the arguments are."""

    def flat(value: Any, dims: Any) -> list[Dims]:
        if dims is None or not _tensors(value):
            return [{}] * len(_tensors(value))
        if isinstance(value, torch.Tensor):
            pairs = dims.items() if isinstance(dims, Mapping) else enumerate(dims)
            return [{range(value.ndim)[axis]: dim for axis, dim in pairs}]
        if isinstance(dims, Mapping):
            if unknown := [key for key in dims if key not in value]:
                raise TensetError(f"{unknown[0]!r} is not among {', '.join(map(repr, value))}")
            dims = [*map(dims.get, value)]
        parts = pytree.tree_leaves(value, lambda each: each is not value)
        if len(dims) != len(parts):
            raise TensetError(f"it has {len(dims)} entries for {len(parts)} values")
        return [each for pair in zip(parts, dims, strict=True) for each in flat(*pair)]

    advice = "give it as for torch.export.export"
    with _as_one_line(f"{name}: dynamic_shapes does not fit example_inputs", advice):
        if hasattr(dynamic_shapes, "dynamic_shapes"):  # ShapesCollection or AdditionalInputs
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, call.args, call.kwargs)
        dims = flat(_bound(module, call.args, call.kwargs, name), dynamic_shapes)
    return dict(zip(call.names, dims, strict=True))


def _export(module: torch.nn.Module, call: _Call, dims: Mapping[str, Dims], name: str) -> Any:
    with _as_one_line(f"{name}: fails on example_inputs", "pass what forward takes"):
        outputs = _run(module, call)
    if not _tensors(outputs):
        raise TensetError(f"{name}: forward returns no tensor; return one, or a tuple or a dict")
    if any(x.is_complex() for x in _tensors((call.tensors, outputs))):
        raise TensetError(f"{name}: takes or returns complex numbers; use torch.view_as_real")
    advice = "this error's __cause__ has its whole report"
    with _as_one_line(f"{name}: PyTorch cannot export it", advice), _quiet():
        return torch.onnx.export(
            _Flat(module, call),
            ([*call.mapped().tensors.values()],),
            dynamic_shapes=([*dims.values()],) if any(dims.values()) else None,
            input_names=call.names,
            output_names=_output_names(outputs, call),
            dynamo=True,
            verbose=False,
        )


def _exported_shapes(exported: Any, dims: Mapping[str, Dims], name: str) -> Shapes:
    """The sizes for which PyTorch found that the trace holds. ONNX has no place for them."""
    may_be_fixed = torch.export.Dim.AUTO, torch.export.Dim.STATIC, None

    def allowed(key: str, axis: int, size: Any) -> int | range:
        dim = dims[key].get(axis)
        if isinstance(size, int) or size.node.expr.is_number:
            low = high = int(size)
        else:
            expression = size.node.expr
            bounds = exported.range_constraints.get(expression)
            bounds = size.node.shape_env.bound_sympy(expression) if bounds is None else bounds
            low, high = int(max(bounds.lower, 0)), int(min(bounds.upper, MAX_ELEMENTS))
        if low == high:
            if not (isinstance(dim, int) or dim in may_be_fixed):  # the exporter would not say
                raise TensetError(
                    f"{name}: the export holds only where axis {axis} of {key!r} is {low}; "
                    f"leave it out of dynamic_shapes, {_OR_FORWARD}"
                )
            return low
        if low == 2 and expression.is_symbol:  # PyTorch assumes that; the check tries 1
            low = getattr(dim, "min", None) or 0
        step = expression.diff() if len(expression.free_symbols) == 1 else None  # of 8 * Dim(...)
        return range(low, high + 1, int(step) if step and step.is_Integer else 1)

    return {
        key: tuple(allowed(key, axis, size) for axis, size in enumerate(x.shape))
        for key, x in zip(dims, _traced_inputs(exported), strict=True)
    }


def _traced_inputs(exported: Any) -> list[torch.Tensor]:
    """They have no values, and their open sizes are symbols."""
    names = set(exported.graph_signature.user_inputs)
    return _tensors([node.meta.get("val") for node in exported.graph.nodes if node.name in names])


def _wishes(exported: Any) -> list[Callable[[int], int]]:
    """Sizes to check at: the least, odd ones, and each that the trace assumed away, as it does at
    `if x.shape[0] == 5`. PyTorch would assert that at each run, and the exporter drops the test."""
    sizes = (size for x in _traced_inputs(exported) for size in x.shape)
    nodes = {size.node.expr: size.node for size in sizes if not isinstance(size, int)}
    tests = []
    if nodes:
        facts = next(iter(nodes.values())).shape_env
        tests = [
            each.expr for each in chain(facts.guards, *facts.deferred_runtime_asserts.values())
        ]
    gaps = {
        (nodes[test.lhs].hint, int(test.rhs))
        for test in tests
        if getattr(test, "rel_op", "") == "!=" and test.lhs in nodes and test.rhs.is_Integer
    }

    def moved(own: int, gap: int, size: int) -> int:
        return gap if size == own else size

    odd = [partial(moved, own, gap) for own, gap in sorted(gaps) if gap <= _LARGEST_GAP]
    return [lambda _: 1, lambda size: size + 3, *odd]


def _narrowed(exported: Shapes, asked: Shapes, options: Options) -> Shapes:
    """What was asked for, which the export must allow. Of other sizes, all that it allows."""
    shapes = {name: [*shape] for name, shape in exported.items()}
    for name, shape in asked.items():
        for axis, size in enumerate(shape):
            wanted, allowed = _as_range(size), _as_range(exported[name][axis])
            if wanted[0] not in allowed or wanted[-1] not in allowed:
                raise TensetError(
                    f"{options.network}: the export holds only where axis {axis} of {name!r} is "
                    f"{_words(allowed)}, not {_words(wanted)}; ask for that, {_OR_FORWARD}"
                )
            shapes[name][axis] = size
    return {name: tuple(shapes[name]) for name in shapes if name not in options.input_value}


def _words(sizes: range) -> str:
    if sizes[-1] >= MAX_ELEMENTS:
        return f"{sizes[0]} or more"
    return f"{sizes[0]}..{sizes[-1]}" if len(sizes) > 1 else str(sizes[0])


def _checked_answers(
    module: torch.nn.Module,
    example: _Call,
    others: Sequence[_Call],
    options: Options,
    progress: Progress,
) -> list[_Answer]:
    """The module's, which ONNX Runtime must give too."""
    name, model = options.network, options.model
    assert model
    try:
        reference = open_reference(model, 1, name)
    except CannotLoad as refusal:
        progress.note(f"{refusal}; only the library is compared with the module")
        reference = None
    dtypes = {dtype_name(each.data_type) for each in model.graph.initializer}
    answers: dict[str, _Answer] = {}
    for call in (example, *others):
        if (sizes := _sizes(inputs := call.arrays)) in answers:
            continue
        try:
            with _as_one_line(f"{name}: fails at {sizes}", "change example_inputs"):
                expected = [*map(_array, _tensors(_run(module, call)))]
        except TensetError:
            if call is example:
                raise
            continue  # no caller can want these sizes
        arrays = [*inputs.values(), *expected]
        tolerance = tolerance_for({*dtypes, *(x.dtype.name for x in arrays)}).network
        advice = _EXPORT_ADVICE if call is example else "leave those sizes out with input_shape"
        with _as_one_line(f"{name}: PyTorch's export fails at {sizes}", advice):
            error = relative_error(reference(inputs), expected) if reference else 0
        if error > tolerance:
            if error <= 10 * _unsteadiness(module, call, expected):
                progress.say(
                    f"{name} is random, keeps a state or magnifies rounding, "
                    "so the library is not compared with the module"
                )
                return []
            raise TensetError(
                f"{name}: PyTorch's export differs from the module by {error:.1e} of the largest "
                f"value at {sizes}; {advice}"
            )
        answers[sizes] = _Answer(inputs, expected, tolerance)
    return [*answers.values()]


def _unsteadiness(module: torch.nn.Module, call: _Call, expected: list[np.ndarray]) -> float:
    """How far the outputs move in another run, whose inputs differ as by rounding."""
    nudged = call.mapped(lambda _, x: x * (1 + _NUDGE) if x.is_floating_point() else x)
    return relative_error([*map(_array, _tensors(_run(module, nudged)))], expected)


def _run(module: torch.nn.Module, call: _Call) -> Any:
    call = call.mapped()
    with torch.no_grad():
        return module(*call.args, **call.kwargs)


@contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Each part gets its own mode back, as some may have been frozen."""
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        yield
    finally:
        for part, is_training in modes.items():
            part.training = is_training


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, and prints whole graphs when it fails."""
    disabled, sink = logging.root.manager.disable, io.StringIO()
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sink), redirect_stderr(sink):
            yield
    finally:
        logging.disable(disabled)


@contextmanager
def _as_one_line(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a module may raise anything
        cause: BaseException = error
        while isinstance(cause, torch.onnx.OnnxExporterError) and cause.__cause__:
            cause = cause.__cause__  # the exporter's own text is a page of advice
        kind = "" if isinstance(cause, TensetError) else f"{type(cause).__name__}: "
        line = str(cause).strip().partition("\n")[0][:300].rstrip(". ")
        raise TensetError(f"{what} ({kind}{line}); {advice}") from error
