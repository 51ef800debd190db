"""Turn a group of stages into a compute graph, and the buffers that it is called on."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tenset.frontend.fusion import Group, exact_indices, reshaped
from tenset.frontend.network import Node
from tenset.frontend.tensor import Shape, Window, is_affine
from tenset.program.expression import Expression, Load, Operation, rewrite, walk
from tenset.program.graph import ComputeGraph, Stage, placeholder, unique_name
from tenset.program.index import Index, flatten, unflatten
from tenset.program.open_graph import parameterized
from tenset.program.size import magnitude

_MAX_INLINED_NODES = 100  # keeps expressions shallow enough to walk by recursion


def assemble(
    groups: Sequence[Group], constants: Collection[str], renamed: Mapping[str, str]
) -> Node:
    """`renamed` gives the buffers that are the network's outputs their ports' names."""
    stages = {b: x for group in groups for b, x in _inline(group, _reshape(group)).items()}
    members = [draft for group in groups for draft in group.members]
    named: dict[str, Stage] = {}  # by buffer
    inputs: dict[Window, Stage] = {}

    def fresh(name: str) -> str:
        return unique_name(name, (stage.name for stage in (*named.values(), *inputs.values())))

    def resolve(load: Load) -> Expression:
        window = Window.of(load)
        if producer := named.get(window.buffer):
            return producer(*indices_in(producer, load))
        if window not in inputs:
            is_weight = window.buffer in constants
            inputs[window] = placeholder(
                fresh("weight" if is_weight else "data"), window.shape, load.dtype, is_weight
            )
        return inputs[window](*load.indices)

    for buffer, stage in stages.items():
        assert stage.body
        body = rewrite(stage.body, {}, resolve)
        named[buffer] = replace(stage, name=fresh(stage.name), body=body)
    result = members[-1]
    arguments = [stage.name for stage in (*inputs.values(), named[result.buffer])]
    buffers = (*(window.buffer for window in inputs), result.buffer)
    graph, sizes = parameterized(ComputeGraph.of((*inputs.values(), *named.values()), arguments))
    return Node(
        graph,
        tuple(renamed.get(buffer, buffer) for buffer in buffers),
        result.error,
        tuple(dict.fromkeys(draft.origin for draft in members)),
        sizes,
    )


def indices_in(producer: Stage, load: Load) -> tuple[Index, ...]:
    indices, shape = exact_indices(load), Window.of(load).shape
    assert indices is not None
    if shape == producer.shape:
        return tuple(indices)
    return unflatten(flatten(indices, shape), producer.shape)


def _reshape(group: Group) -> dict[str, Stage]:
    """Followers take their reduction's shape, and other maps that in which they are read."""
    stages = {}
    seen_as: dict[str, Shape] = {}
    for draft in reversed(group.members):
        stage = draft.stage
        if draft.buffer in group.followers:
            stage = reshaped(stage, *group.shape_of(stage))
        elif draft.kind == "map":
            stage = reshaped(stage, seen_as.get(draft.buffer, stage.shape))
        seen_as.update(map(Window.of, stage.loads))
        stages[draft.buffer] = stage
    return dict(reversed(stages.items()))


def _may_cancel(term: Expression) -> bool:
    """A sum's own product goes unrounded. So one from the file stays a stage, unless a square."""
    return isinstance(term, Operation) and term.name == "mul" and len(set(term.operands)) > 1


def _inline(group: Group, stages: dict[str, Stage]) -> dict[str, Stage]:
    """Write each map that is read once into its reader, if that is a map or reduces a row."""
    reads = Counter(buffer for draft in group.members for buffer, _ in draft.reads)
    once = {
        draft.buffer for draft in group.members if draft.kind == "map" and reads[draft.buffer] == 1
    }
    for draft in group.members:
        reader = stages[draft.buffer]

        def expand(load: Load, reader: Stage = reader) -> Expression:
            buffer = Window.of(load).buffer
            if buffer not in once:
                return load
            producer = stages[buffer]
            assert producer.body
            nodes = list(walk(producer.body))
            per_row = group.followers >= {buffer} and magnitude(producer.size) < magnitude(
                reader.iterations
            )
            divides = not is_affine(*(node for node in nodes if isinstance(node, Index)))
            if reader.reducer == "sum" and _may_cancel(producer.body):
                return load
            if per_row or len(nodes) > _MAX_INLINED_NODES or (divides and reader.reduce_axes):
                return load
            del stages[buffer]
            at = indices_in(producer, load)
            return rewrite(producer.body, dict(zip(producer.axes, at, strict=True)))

        if draft.kind in ("map", "row"):
            assert reader.body
            stages[draft.buffer] = replace(reader, body=rewrite(reader.body, {}, expand))
    return stages
