"""Say what becomes of each of a model's nodes: fold the constant ones, inline functions and the
graphs of control flow, and translate the rest. `forks` has the order in which they come."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
from onnx import NodeProto

from tenset.errors import TensetError
from tenset.frontend.builder import Builder
from tenset.frontend.facts import decide
from tenset.frontend.forks import Fails, Names, Paths, Results, Unjoined, Walk, look_up, retrying
from tenset.frontend.functions import (
    MAX_DEPTH,
    Attributes,
    Functions,
    bound,
    definition_of,
    has_definition,
    nodes_of,
)
from tenset.frontend.node_by_node import NodeRunner, NoReference
from tenset.frontend.nodes import (
    domain_of,
    initializers_of,
    label_of,
    names_read,
    nodes_in,
    opsets_of,
    typed_like,
)
from tenset.frontend.ports import type_error
from tenset.frontend.stored_tensors import array_of
from tenset.frontend.subgraphs import REPEATERS, Body, Refused
from tenset.frontend.tensor import Tensor
from tenset.frontend.translate import KEEP_VIEWS, TRANSLATORS, recurrent
from tenset.frontend.translate.attention import OPEN_TRANSLATORS
from tenset.frontend.translate.containers import is_plain, tensors_of
from tenset.frontend.translate.site import Site, Value
from tenset.program.dtype import FLOAT32, HALVES, UnsupportedTypeError
from tenset.program.size import equal, is_open
from tenset.system.memory import forget_file_pages

OLDEST_OPSET = 7
_MAX_NODES = 1_000_000  # with functions written out, which a few lines can double fifty times
_INVALID = (ValueError, LookupError)  # what a translator raises for a node that nothing could run
_REFUSALS = (*_INVALID, NotImplementedError, TypeError, ArithmeticError)
_RANDOM = frozenset(
    """Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform
    RandomUniformLike""".split()
)


def translate_model(
    model: onnx.ModelProto,
    source: str,
    builder: Builder,
    inputs: Mapping[str, Tensor],
    inner: Iterable[str] = (),
    unrolls: bool = False,
) -> Mapping[str, Value | None]:
    """The main graph's outputs by name, and those of its `inner` values that every run has.
    `unrolls` is for recurrent layers of fixed sizes, so that the network stays fixed."""
    opsets = opsets_of(model)
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opsets.get("", newest) <= newest:
        raise TensetError(
            f"{source}: uses opset {opsets['']}; export it with an opset from "
            f"{OLDEST_OPSET} to {newest}"
        )
    traversal = _Traversal(model, source, builder, unrolls)
    if traversal.functions.count_of(model.graph.node) > _MAX_NODES:
        raise TensetError(
            f"{source}: has over {_MAX_NODES:,} nodes once its functions are written out; "
            "export it in parts"
        )
    try:
        outputs = traversal.graph(model.graph, names := Names(ChainMap(dict(inputs)), opsets))
    except UnsupportedTypeError as error:
        raise type_error(f"{source}: a branch gives", str(error)) from error
    except Unjoined:
        raise TensetError(
            f"{source}: the rank or type of an output depends on the inputs; fix those with "
            "--input-shape or --input-value"
        ) from None
    if traversal.refused:
        listed = ", ".join(
            f"{name} ({reason})" if reason else name
            for name, reason in sorted(traversal.refused.items())
        )
        raise TensetError(
            f"{source}: cannot import {listed}; check the input shapes, or export "
            "the model without these operators"
        )
    returned = dict(zip((value.name for value in model.graph.output), outputs, strict=True))
    return {name: names.values.get(name) for name in inner} | returned


class _Traversal:
    def __init__(
        self, model: onnx.ModelProto, source: str, builder: Builder, unrolls: bool
    ) -> None:
        self.source, self.builder, self.paths = source, builder, Paths(source)
        self.functions = Functions(model)
        self.refused: dict[str, str] = {}  # each operator's first reason
        self._translators = TRANSLATORS | (recurrent.UNROLLING if unrolls else {})
        self._main = builder.scope  # the one block that every run enters

    def graph(self, graph: onnx.GraphProto, names: Names) -> list[Value | None]:
        for name, tensor in initializers_of(graph).items():
            try:
                if name not in names.values.maps[0]:
                    names.values[name] = self.builder.constant(array_of(tensor))
            except (ValueError, TypeError, LookupError) as error:
                raise TensetError(
                    f"{self.source}: weight {name!r} cannot be read "
                    f"({error}); export the model again"
                ) from error
        return self._walk(graph.node, [output.name for output in graph.output], names)

    def _walk(
        self, nodes: Sequence[NodeProto], outputs: Sequence[str], names: Names
    ) -> list[Value | None]:
        if names.depth > MAX_DEPTH:
            raise TensetError(
                f"{self.source}: its functions and branches are nested over {MAX_DEPTH} deep; "
                "export it with its functions inlined"
            )
        return Walk(self, nodes, outputs).results(names)

    def node(self, node: NodeProto, names: Names, readers: Sequence[list[NodeProto]]) -> Results:
        """The node's results, or none if it or one of its producers is refused."""
        node, name = bound(node, names.attributes), _operator_of(node)
        inputs = [look_up(self, each, names) for each in node.input]
        if any(given and value is None for given, value in zip(node.input, inputs, strict=True)):
            self._refuse_unknown(node, names)
            return []
        site = Site(self.builder, node, names.opsets.get(domain_of(node), 1), inputs, readers[0])
        where = f"at {node.name or node.output[0]!r}"
        try:
            if function := self.functions.called_by(node):
                return self._call(site, names, function, {})
            if name == "If":
                (condition,) = self.builder.read(site[0].reshape(()))
                side = "else_branch" if decide(equal(condition, 0)) else "then_branch"
                return self.graph(site.attribute(side), names.inner(depth=names.depth + 1))
            if name in REPEATERS:
                return self._repeated(site, names, readers)
            if (results := self._standard(name, site, names)) is not None:
                return results
            self.refused.setdefault(name, "")
        except Refused as refusal:
            self.refused = refusal.args[0] | self.refused
        except UnsupportedTypeError as error:
            raise type_error(f"{self.source}: {name} {where} uses", str(error)) from error
        except _REFUSALS as error:
            why = " ".join(str(error).split())
            if self.builder.scope is not self._main and isinstance(error, _INVALID):
                raise Fails(f"{label_of(node)}: {why}") from error
            self.refused.setdefault(name, f"{where}: {why}")
        return []

    def _refuse_unknown(self, node: NodeProto, names: Names) -> None:
        """Even what cannot be translated, for lack of its inputs, is in the one list."""
        for each in nodes_in(node):
            name, opset = _operator_of(each), names.opsets.get(domain_of(each), 1)
            is_listed = name in TRANSLATORS or name in REPEATERS or name == "If"
            if not (is_listed or self.functions.called_by(each) or has_definition(each, opset)):
                self.refused.setdefault(name, "")

    def _repeated(self, site: Site, names: Names, readers: Sequence[list[NodeProto]]) -> Results:
        if self._reads_constants(site, names) and (folded := self._fold(site, names)):
            return folded
        graph = site.attribute("body")
        returned = [any(not reader.op_type for reader in each) for each in readers]
        body = Body(graph, partial(self._turn, graph, names), returned)
        with retrying(self.builder, False):  # each try would learn of new symbols of its own
            return REPEATERS[site.node.op_type](site, body)

    def _turn(self, graph: onnx.GraphProto, names: Names, inputs: Sequence[Value]) -> list[Value]:
        """What it refuses is not yet listed, as the loop may find another way."""
        if len(inputs) != len(graph.input):
            raise ValueError(f"its body takes {len(graph.input)} inputs, not {len(inputs)}")
        names, before = names.inner(depth=names.depth + 1), dict(self.refused)
        names.values.update(zip((x.name for x in graph.input), map(_alone, inputs), strict=True))
        try:
            with self.paths.another():
                results = self.graph(graph, names)
        except Unjoined:
            raise NotImplementedError("the rank of a result depends on the inputs") from None
        finally:
            found, self.refused = self.refused, before
        if found != before or any(value is None for value in results):
            raise Refused(found)
        return [value for value in results if value is not None]

    def _reads_constants(self, site: Site, names: Names) -> bool:
        read = [look_up(self, x, names) for x in names_read(site.node) if x in names.values]
        return _are_constants(read)

    def _standard(self, name: str, site: Site, names: Names) -> Results | None:
        """Constants take the same translator as inputs, so that an operator has one meaning."""
        if name in KEEP_VIEWS or name == "Optional" or not self._reads_constants(site, names):
            return self._translated(name, site, names)
        refused = dict(self.refused)
        try:
            results = self._translated(name, site, names)
        except (TensetError, Fails, *_REFUSALS):
            if folded := self._fold(site, names):
                return folded
            raise
        if results and None not in results and len(results) >= len(site.node.output):
            if not _are_constants(results):  # it is random, or a native's
                return self._fold(site, names) or results
            return [self._constant(_array(value)) for value in results]
        if folded := self._fold(site, names):
            self.refused = refused  # of the nodes in its definition
        return folded or results

    def _translated(self, name: str, site: Site, names: Names) -> Results | None:
        for_open_sizes = OPEN_TRANSLATORS.get(name) if self.builder.symbols else None
        if not (translator := self._translators.get(name, for_open_sizes)):
            is_defined = has_definition(site.node, site.opset)
            return self._call(site, names, *definition_of(site)) if is_defined else None
        result = translator(site)
        results = [result] if isinstance(result, Tensor) else result
        if any(tensor.declared in HALVES for tensor in tensors_of(site.inputs)):
            results = [*map(partial(_declared, site), results, typed_like(site.node, site.opset))]
        return [self._tidied(x) if isinstance(x, Tensor) else x for x in results]

    def _tidied(self, x: Tensor) -> Tensor:
        """The fixed part of an open shape is a constant."""
        if x.sizes and (known := self.builder.known(x)) is not None and not is_open(*known):
            return self.builder.sizes(known, x.shape, x.dtype)
        return self.builder.simple(x)

    def _call(
        self, site: Site, names: Names, function: onnx.FunctionProto, defaults: Attributes
    ) -> Results:
        node, pairs = site.node, zip(function.input, site.inputs, strict=False)
        values: dict[str, Value | None] = {name: _alone(x) for name, x in pairs if x is not None}
        given = {a.name: a for a in (*function.attribute_proto, *node.attribute)}
        outputs = [
            name if used else "" for name, used in zip(function.output, node.output, strict=False)
        ]
        opsets = {**names.opsets, **opsets_of(function)}
        inner = Names(ChainMap(values), opsets, {**defaults, **given}, names.depth + 1)
        return self._walk(nodes_of(function, node, values), outputs, inner)

    def _fold(self, site: Site, names: Names) -> list[Value] | None:
        """For a node on constants that no translator takes."""
        node = site.node
        is_random = any(each.op_type in _RANDOM for each in nodes_in(node))
        if is_random or not onnx.defs.has(node.op_type, domain_of(node)):
            return None
        arrays = {x: _array(look_up(self, x, names)) for x in names_read(node) if x in names.values}
        try:
            results = NodeRunner(names.opsets, [*self.functions.by_key.values()])(node, arrays)
        except NoReference:
            return None
        if any(result is None for result in results):  # an optional
            return None
        forget_file_pages(*(x for x in arrays.values() if isinstance(x, np.ndarray)))
        remaining = iter(results)
        return [self._constant(next(remaining) if name else []) for name in node.output]

    def _constant(self, array: np.ndarray | list[np.ndarray]) -> Value:
        if isinstance(array, list):
            return tuple(map(self.builder.constant, array))
        return self.builder.constant(array)


def _operator_of(node: NodeProto) -> str:
    return f"{domain}.{node.op_type}" if (domain := domain_of(node)) else node.op_type


def _alone(value: Value) -> Value:
    """For a graph whose readers of it we have not counted."""
    return replace(value, linear=None) if isinstance(value, Tensor) else value


def _are_constants(values: Results) -> bool:
    return all(map(is_plain, values)) and all(x.is_constant for x in tensors_of(values))


def _declared(site: Site, result: Value, like: list[int]) -> Value:
    """A result in float32 is a half for ONNX, if the inputs that it is typed like are."""
    types = sorted(
        {x.declared for x in tensors_of(filter(is_plain, (site.inputs[n] for n in like)))}
    )
    if len(types) > 1:
        raise ValueError(f"it mixes {' and '.join(types)}")
    if isinstance(result, Tensor) and result.stored == FLOAT32 and HALVES.intersection(types):
        return replace(result, declared=types[0])
    return result


def _array(value: Value | None) -> np.ndarray | list[np.ndarray]:
    """In ONNX's type, so a constant that is computed from halves is a half again."""
    with np.errstate(over="ignore"):
        arrays = [
            np.asarray(x.value, x.declared if x.declared in HALVES else None, order="C")
            for x in tensors_of([value])
        ]
    return arrays[0] if isinstance(value, Tensor) else arrays
