"""Tell what a compute graph computes from its structure, whatever its stages are called."""

import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from tenset.program.dtype import INT32
from tenset.program.expression import (
    Constant,
    Expression,
    Load,
    Operation,
    loads,
    unwidened,
    variables,
    walk,
)
from tenset.program.graph import ComputeGraph, Stage, count_flops, uses
from tenset.program.index import Index, Variable
from tenset.program.operators.attention import attention_of
from tenset.program.operators.contraction import contraction_of, separable_products, term_of
from tenset.program.routines import RANKINGS

_ACTIVATIONS = {
    "min": "clip",
    "erf": "gelu",
    "normal_cdf": "gelu",
    "tanh": "tanh",
    "sigmoid": "sigmoid",
}


class _Core(NamedTuple):
    text: str
    signature: tuple[Hashable, ...]
    last: Stage  # the stages after it are the epilogue


def describe(graph: ComputeGraph) -> str:
    """A name such as "conv 3x3/2 56x56x64->128 +bias +relu"."""
    core = _core(graph)
    return " +".join([core.text, *_epilogue(graph, core.last)])


def signature(graph: ComputeGraph) -> Hashable:
    """The main stage's kind and sizes. Layouts, padding stages and epilogues do not change it."""
    return _core(graph).signature


def _core(graph: ComputeGraph) -> _Core:
    stage = graph.main_stage
    if stage.routine:
        sizes = stage.shape[1], graph.inputs[0].shape[1], stage.size // stage.shape[1]
        name = f"{sizes[0]} {stage.routine}" if stage.routine in RANKINGS else stage.routine
        text = f"{name.replace('_', ' ')} of {sizes[1]}" + f" in {sizes[2]} lines" * (sizes[2] > 1)
        return _Core(text, (stage.routine, *sizes), stage)
    if not stage.reduce_axes:
        return _Core(
            f"{_movement(graph)} {_sizes(stage.shape)}", ("elementwise", stage.size), stage
        )
    core = _winograd(graph) or _contraction(graph, stage) or _reduction(graph, stage)
    return _attention(graph) or _separable(graph, core) or core


def _movement(graph: ComputeGraph) -> str:
    """What a graph without a reduction does."""
    reads = [load for stage in graph.stages for load in stage.loads]
    if any(not isinstance(index, Index) for load in reads for index in load.indices):
        return "gather"
    if (
        any(stage.body and count_flops(stage.body) for stage in graph.stages)
        or not graph.output.dtype.is_float
    ):
        return "elementwise"
    return "concat" if len(graph.inputs) > 1 else "copy"


def _sizes(sizes: Iterable[int]) -> str:
    return "x".join(map(str, sizes)) or "1"


def _product(axes: Iterable[Variable]) -> int:
    return math.prod(axis.extent for axis in axes)


def _source(graph: ComputeGraph, load: Load) -> Stage:
    """The tensor behind any stages that only pad or rearrange it."""
    stage = graph.by_name[load.tensor]
    while len(stage.producers) == 1 and not stage.reduce_axes:
        stage = graph.by_name[stage.producers[0]]
    return stage


def _image(shape: tuple[int, ...]) -> str:
    return _sizes(shape[1:] if len(shape) > 2 and shape[0] == 1 else shape)


def _window(stage: Stage, load: Load) -> tuple[tuple[int, ...], int]:
    """The extents of the reduction axes that slide with an output axis, and the largest stride."""
    extents, stride = [], 1
    for index in load.indices:
        if isinstance(index, Index):
            steps = [index.stride(axis) for axis in stage.axes if axis in index.variables]
            sliding = [axis.extent for axis in stage.reduce_axes if axis in index.variables]
            # A grouped convolution's channel, `f // n * c + rc`, has no constant step.
            if (
                len(steps) == 1
                and steps[0]
                and (not sliding or index is not load.indices[-1] or steps[0] < sliding[0])
            ):
                extents += sliding
                stride = max(stride, steps[0])
    return tuple(extents), stride


def _window_text(window: tuple[int, ...], stride: int) -> str:
    return _sizes(window) + f"/{stride}" * (stride > 1)


def _contraction_signature(
    rows: int, columns: int, depth: int, window: tuple[int, ...], stride: int
) -> tuple[Hashable, ...]:
    return "contraction", rows, columns, depth, window, stride if window else 1


def _contraction(graph: ComputeGraph, stage: Stage) -> _Core | None:
    """A sum of products of two tensors: a matmul, or any convolution."""
    if (product := contraction_of(stage)) and product.is_quantized:
        core = _product_of(graph, stage, product.first, product.second, product.products)
        kind = "int8" if product.is_integer else "packed"
        kind += " block" * (stage.dtype.is_float and product.is_integer)
        return _Core(f"{kind} {core.text}", (*core.signature, kind), stage)
    body = term_of(stage)
    if stage.reducer != "sum" or not isinstance(body, Operation) or body.name != "mul":
        return None
    factors = [loads(operand) for operand in body.operands]
    if [len(factor) for factor in factors] != [1, 1] or factors[0] == factors[1]:
        return None
    data, second = sorted(
        (factor[0] for factor in factors),
        key=lambda load: (not _window(stage, load)[0], _source(graph, load).is_weight),
    )
    return _product_of(graph, stage, data, second)


def _product_of(
    graph: ComputeGraph, stage: Stage, data: Load, second: Load, products: int = 1
) -> _Core:
    row_axes = [axis for axis in stage.axes if axis.extent > 1 and axis not in variables(second)]
    shared = [axis for axis in stage.axes if axis in variables(data) & variables(second)]
    rows, depth = _product(row_axes), _product(stage.reduce_axes) * products
    columns = stage.size // rows
    window, stride = _window(stage, data)
    source = _source(graph, data)
    each = products if source.dtype == data.dtype else 1  # of the channels, in one element
    image = _image((*source.shape[:-1], *(size * each for size in source.shape[-1:])))
    is_grouped = any(
        isinstance(index, Index) and index.stride(axis) is None
        for index in data.indices
        for axis in shared
    )
    if channels := _transposed_channels(stage, data):
        return _Core(
            f"transposed conv {_image(source.shape)}->{stage.shape[-1]}",
            ("transposed", stage.size, channels),
            stage,
        )
    if window and shared and depth == math.prod(window):
        text = f"depthwise {_window_text(window, stride)} {_image(source.shape)}"
    elif window or (len(source.shape) > 3 and len(row_axes) > 1 and (is_grouped or not shared)):
        shown = window or (1,) * (len(source.shape) - 2)
        text = f"{'grouped ' * bool(shared)}conv {_window_text(shown, stride)} {image}->{columns}"
    else:
        batch = _product(shared)
        text = "matmul " + f"{batch} of " * (batch > 1) + _sizes((rows, depth, columns // batch))
    return _Core(text, _contraction_signature(rows, columns, depth, window, stride), stage)


def _attention(graph: ComputeGraph) -> _Core | None:
    if not (attention := attention_of(graph)):
        return None
    heads, queries = _product(attention.batch_axes), _product(attention.row_axes)
    sizes = queries, attention.depth_axis.extent, attention.key_axis.extent
    return _Core(
        "attention " + f"{heads} of " * (heads > 1) + _sizes(sizes),
        ("attention", heads, *sizes, attention.axes[-1].extent),
        [stage for stage in graph.stages if stage.reduce_axes][-1],
    )


def _separable(graph: ComputeGraph, main: _Core) -> _Core | None:
    """Such as "conv 1x1, depthwise 3x3/2, 1x1 112x112x16->96->24"."""
    if not (products := separable_products(graph)):
        return None
    words, image = [], _image(_source(graph, products[0].first).shape)
    for product in products:
        stage, data, _ = product
        if product.is_depthwise:
            words.append(f"depthwise {_window_text(*_window(stage, data))}")
        else:
            words.append("conv " * (not words) + _sizes((1,) * (len(stage.axes) - 2)))
            image += f"->{stage.shape[-1]}"
    return _Core(f"{', '.join(words)} {image}", main.signature, products[-1].stage)


def _transposed_channels(stage: Stage, data: Load) -> int:
    """The input channels of a transposed convolution, else 0. Its window either skips the gaps
    between input pixels, `(h + k) // 2`, or moves with the output's phase, `h + phase + k`."""
    indices = [index for index in data.indices if isinstance(index, Index)]
    for index in indices:
        taps = index.variables.intersection(stage.reduce_axes)
        outputs = index.variables - taps
        if (
            taps
            and outputs
            and (len(outputs) > 1 or None in map(index.stride, taps))
            and (index is not data.indices[-1])
        ):  # there it is a grouped convolution's channel
            return _product(axis for axis in stage.reduce_axes if Index.of(axis) in indices)
    return 0


def _winograd(graph: ComputeGraph) -> _Core | None:
    """Ansor's form: a transform by a constant matrix, a batch of matmuls, and the inverse."""
    reductions = [stage for stage in graph.stages if stage.reduce_axes]
    if len(reductions) < 3:
        return None
    product, inverse = reductions[-2:]
    matrices = [graph.by_name[name] for name in inverse.producers if name != product.name]
    consumers = graph.consumers(inverse.name)
    if not (
        len(matrices) == len(consumers) == len(product.reduce_axes) == 1
        and matrices[0].body
        and not matrices[0].loads
        and len(matrices[0].axes) == 2
    ):
        return None
    transformed, tile = matrices[0].shape
    window, image = (transformed - tile + 1,) * 2, consumers[0]
    channels, filters = product.reduce_axes[0].extent, image.shape[-1]
    text = f"winograd conv {_sizes(window)} {_image((*image.shape[:-1], channels))}->{filters}"
    return _Core(
        text,
        _contraction_signature(
            image.size // filters, filters, channels * math.prod(window), window, 1
        ),
        image,
    )


def _reduction(graph: ComputeGraph, stage: Stage) -> _Core:
    bodies = [part.body for part in graph.stages if part.body]
    reducers = [part.reducer for part in graph.stages if part.reduce_axes]
    sizes = (stage.size, _product(stage.reduce_axes))
    shape = max((part.shape for part in graph.inputs), key=math.prod, default=stage.shape)
    window, stride = _window(stage, stage.loads[0]) if stage.loads else ((), 1)
    pool = {"sum": "average"}.get(stage.reducer, stage.reducer) + " pool"
    if {"max", "sum"} <= set(reducers) and any(uses(body, "exp") for body in bodies):
        kind, text = "softmax", f"softmax {_sizes(graph.output.shape)}"
    elif graph.output.size > stage.size and any(uses(body, "sqrt", "pow") for body in bodies):
        kind, text = "norm", f"norm {_sizes(graph.output.shape)}"
    elif stage.dtype == INT32 and stage.reducer == "max" and graph.output.size == 1:
        kind, text = "check", f"index check {_sizes(shape)}"
    elif stage.dtype == INT32 and graph.output.size == 1 and any(uses(x, "lt") for x in bodies):
        kind, text = "check", f"index check {_sizes(shape)}"  # at open sizes it counts the faults
    elif window:
        kind, text = stage.reducer, f"{pool} {_window_text(window, stride)} {_image(shape)}"
    elif len(shape) > len(stage.reduce_axes) > 1 and stage.size > 1:
        kind, text = stage.reducer, f"global {pool} {_image(shape)}"
    else:
        kind, text = stage.reducer, f"{stage.reducer} of {sizes[1]} in {_sizes(shape)}"
    return _Core(text, (kind, *sizes), graph.output)


def _epilogue(graph: ComputeGraph, last: Stage) -> list[str]:
    derived, words = {last.name}, []
    for stage in graph.stages:
        if stage.body and derived.intersection(stage.producers):
            words += [_word(graph, node, derived, last.size) for node in walk(stage.body)]
            derived.add(stage.name)
    later = [x for x in graph.stages if x.name in derived and x is not last]
    if {"max", "sum"} <= {x.reducer for x in later} and any(
        x.body and uses(x.body, "exp") for x in later
    ):
        words.append("softmax")
    if "clip" in words:  # which is a maximum as well as a minimum
        words = [word for word in words if word != "relu"]
    return [word for word in dict.fromkeys(words) if word]


def _word(graph: ComputeGraph, node: Expression, derived: set[str], size: int) -> str:
    if not isinstance(node, Operation) or not node.dtype.is_float:
        return ""
    others = [
        graph.by_name[operand.tensor]
        for operand in map(unwidened, node.operands)
        if isinstance(operand, Load) and operand.tensor not in derived
    ]
    if node.name == "add" and others:
        is_bias = others[0].size < size or others[0].is_weight or len(others[0].shape) == 1
        return "bias" if is_bias else "add"
    if node.name == "mul" and others:
        return "mul"
    if node.name == "max" and Constant(0, node.dtype) in node.operands:
        return "relu"
    return _ACTIVATIONS.get(node.name, "")
