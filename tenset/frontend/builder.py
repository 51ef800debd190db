"""Makes the stages and other actions of a whole network, before stages are grouped."""

import hashlib
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np

from tenset.frontend.facts import current, require
from tenset.frontend.ledger import Draft, Kind, Ledger
from tenset.frontend.network import Draw, Native, Read
from tenset.frontend.scaled import Scaled
from tenset.frontend.size_values import MOST_ELEMENTS, Ratio, size_values
from tenset.frontend.tensor import Shape, Tensor, Window, broadcast_shape, is_affine, of_size, put
from tenset.program.dtype import HALVES, INT32, INT64, DType
from tenset.program.evaluate import evaluate_stage
from tenset.program.expression import Expression, apply, cast
from tenset.program.graph import Stage, compute
from tenset.program.index import Index, nonlinear_count
from tenset.program.replay import identity_of
from tenset.program.routines import routine_stage
from tenset.program.size import equal, is_open, magnitude, size_of
from tenset.runtime.ports import Port
from tenset.system.memory import forget_file_pages

Element = Callable[..., Expression]
_MAX_VIEW_DIVISIONS = 32  # each reshape of a transposed view multiplies them
_FARTHEST = 2**40  # that is read as a size: past any bound, and still safe to add and multiply


class Builder(Ledger):
    def __init__(self, port_names: Iterable[str], dots: Collection[str] = ()) -> None:
        super().__init__(port_names)
        self.dots = dots  # those of program/dots.py that the target has instructions for
        self.is_quantized = False  # the model
        self.joins = True  # whether several products may share a kernel
        self.merges_siblings = False  # into one product, even if not
        self.scaled: dict[str, Scaled] = {}  # the integers that a buffer stands for
        self.constants: dict[str, np.ndarray] = {}
        self.index_limits: dict[str, int] = {}
        self.origin = ""  # the ONNX node in hand
        self._known: dict[str, tuple[Ratio, ...]] = {}  # buffers that follow from sizes
        self._shared: dict[tuple, Tensor] = {}
        self._ages: dict[str, int] = {}

    def constant(self, value: object, dtype: str | None = None) -> Tensor:
        """NumPy knows bfloat16 here, as `onnx` has taught it."""
        with np.errstate(over="ignore"):
            array = np.asarray(value, dtype, order="C")
        if (name := array.dtype.name) in HALVES:
            array = array.view(DType(name).storage)
        tensor = Tensor.of(self.new_buffer("constant"), array.shape, name, array)
        self.constants[tensor.window.buffer] = array
        return tensor

    def shared_constant(self, array: np.ndarray) -> Tensor:
        """One buffer for equal arrays, which are derived from the file's at each use."""
        key = array.dtype, array.shape, hashlib.sha256(np.ravel(array).data).digest()
        if key not in self._shared:
            self._shared[key] = self.constant(array)
        return self._shared[key]

    def empty(self, shape: Shape, dtype: str) -> Tensor:
        """For a shape with a 0."""
        return self.constant(np.zeros(0, dtype)).view(shape, lambda *at: at[:1])

    def sizes(
        self, values: Sequence[int], shape: Shape | None = None, dtype: str = INT64
    ) -> Tensor:
        """A tensor of a few sizes, by default a vector."""
        shape, values = (len(values),) if shape is None else shape, [*map(current, values)]
        if not is_open(*values):
            return self.constant(np.reshape(np.array(values, dtype), shape))

        def element(at: Index) -> Expression:
            value = of_size(values[-1], DType(dtype))
            for place in reversed(range(len(values) - 1)):
                value = apply(
                    "select", apply("le", at, place), of_size(values[place], DType(dtype)), value
                )
            return value

        result = self._added(compute("sizes", (len(values),), element), "map", is_shared=True)
        self._known[result.window.buffer] = tuple(map(Ratio, values))
        return replace(result, sizes=tuple(values)).reshape(shape)

    def known(self, x: Tensor) -> list[int] | None:
        """Its elements, flat, if they are constants or follow from sizes."""
        if x.is_constant:
            return list(x.value.reshape(-1).tolist())
        if not x.sizes or is_open(*x.shape) or x.offset.sizes or x.size > MOST_ELEMENTS:
            return None
        places = replace(x, data=np.arange(len(x.sizes)), stored=INT64).value
        return [current(x.sizes[at]) for at in places.reshape(-1)]

    def read(self, x: Tensor, low: int = -_FARTHEST, high: int = _FARTHEST) -> list[int]:
        """Its elements, flat, as sizes. Those that depend on data are clamped to these bounds."""
        if (known := self.known(x)) is not None:
            return [each if is_open(each) else int(each) for each in known]
        if is_open(x.size) or x.size > MOST_ELEMENTS:
            raise NotImplementedError(f"it takes its sizes from a tensor of {list(x.shape)}")
        if x.dtype.is_float:
            x = self.map("cast", lambda value: cast(value, INT64), x)
        low, high = max(low, int(x.dtype.range[0])), min(high, int(x.dtype.range[1]))
        key = self.stored(x, range(x.rank)), x.size, low, high
        if key not in self.scope.results:
            label = key[0] if key[0] in self._taken else "value"
            symbols = tuple(self.symbol(label, low, high) for _ in range(x.size))
            self.act(Read(key[0], x.dtype, symbols))
            self.scope.results[key] = symbols
        return [current(size_of(symbol)) for symbol in self.scope.results[key]]

    def draw(self, seed: int | None) -> int:
        """A random key of 31 bits, which is new each time that a run comes here."""
        self.act(Draw(symbol := self.symbol("key"), seed))
        return size_of(symbol)

    def stored(self, x: Tensor, order: Sequence[int]) -> str:
        """A buffer that has `x` in its `dtype`, with its axes in this order."""
        if not x.size:
            return self.constant(np.zeros(0, x.dtype)).window.buffer
        if x.is_half or not x.transpose(order).is_contiguous:
            x = self.compute("copy", x.shape, x, order)
        return x.window.buffer

    def native(
        self,
        name: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[tuple[Shape, str]],
        numbers: Sequence[int] = (),
        reals: Sequence[float] = (),
        error: str = "",
    ) -> list[Tensor]:
        """The outputs, of these shapes and types, of an algorithm in program/natives/."""
        ports = tuple(Port(self.stored(x, range(x.rank)), x.shape, x.dtype) for x in inputs)
        key = name, ports, tuple(outputs), tuple(numbers), tuple(reals)
        if key not in self.scope.results:
            made = tuple(Port(self.new_buffer(name), tuple(s), dtype) for s, dtype in outputs)
            self.act(Native(name, ports, made, key[3], key[4], error, (self.origin,)))
            self.scope.results[key] = [
                Tensor.of(*port) if 0 not in port.shape else self.empty(port.shape, port.dtype)
                for port in made
            ]
        return list(self.scope.results[key])

    def add(self, stage: Stage, kind: Kind, fold: bool = True) -> Tensor:
        """Its result. Folding computes stages of constants now, and repeated stages once."""
        draft = Draft("", stage, kind)
        is_foldable = fold and not (self.symbols and draft.symbols)
        if is_foldable and all(b in self.constants for b, _ in draft.reads):
            arrays = {
                load.tensor: self.constants[buffer].reshape(Window.of(load).shape)
                for buffer, load in draft.reads
            }
            folded = evaluate_stage(stage, arrays)
            forget_file_pages(*arrays.values())
            return self.constant(folded.view(stage.dtype))
        values = size_values(stage, self._contents) if fold and self.symbols else None
        if values and not stage.dtype.is_float:
            return self.sizes([each.numerator for each in values], stage.shape, stage.dtype)
        result = self._added(stage, kind, fold and kind in ("map", "row"))
        if values:
            self._known[result.window.buffer] = values
        return result

    def _contents(self, buffer: str) -> Sequence | None:
        return self.constants[buffer].flat if buffer in self.constants else self._known.get(buffer)  # type: ignore[return-value]

    def _added(self, stage: Stage, kind: Kind, is_shared: bool) -> Tensor:
        result = Tensor.of(buffer := self.new_buffer(stage.name), stage.shape, stage.dtype)
        if is_shared and self.scope.results.setdefault(stage, result) is not result:
            return self.scope.results[stage]
        self._ages[buffer] = len(self.drafts)
        self.drafts[buffer] = Draft(buffer, stage, kind, origin=self.origin)
        self.scope.items.append(buffer)
        return result

    def compute(
        self,
        name: str,
        shape: Shape,
        element: Element,
        order: Sequence[int] = (),
        over: Shape = (),
        reducer: str = "sum",
        kind: Kind = "map",
        fold: bool = True,
    ) -> Tensor:
        """A tensor from a function of its ONNX indices, stored in `order` without unit axes."""
        stored = [axis for axis in order or range(len(shape)) if shape[axis] != 1]
        sizes = [shape[axis] for axis in stored] or [1]

        def stored_element(*at: Index) -> Expression:
            given = dict(zip(stored, at, strict=False))
            return element(*(given.get(a, Index()) for a in range(len(shape))), *at[len(sizes) :])

        stage = compute(name, sizes, stored_element, over=over, reducer=reducer)
        if 0 in shape:
            return self.empty(shape, stage.dtype)
        if 0 in over:
            return self.constant(identity_of(stage).value, stage.dtype).broadcast(shape)
        return self.add(stage, kind, fold=fold).view(
            shape, lambda *at: [at[axis] for axis in stored] or [Index()]
        )

    def leading(self, tensors: Sequence[Tensor]) -> Tensor:
        """The operand whose order a result inherits: the largest, and then the latest. With
        open sizes a product comes before others, as the result may then join its kernel."""
        return max(
            tensors,
            key=lambda tensor: (
                tensor.data is None,
                math.prod(magnitude(axis.extent) for axis in tensor.offset.variables),
                is_open(tensor.size) and self._is_product(tensor.window.buffer),
                self._ages.get(tensor.window.buffer, -1),
            ),
        )

    def _is_product(self, buffer: str) -> bool:
        return buffer in self.drafts and self.drafts[buffer].kind in ("matmul", "window")

    def map(self, name: str, function: Element, *operands: Tensor) -> Tensor:
        """An elementwise function of operands that broadcast."""
        shape = broadcast_shape(*(operand.shape for operand in operands))
        views = [operand.broadcast(shape) for operand in operands]
        return self.compute(
            name,
            shape,
            lambda *at: function(*(view(*at) for view in views)),
            self.leading(views).order,
        )

    def copy(self, x: Tensor, order: Sequence[int] = ()) -> Tensor:
        result = self.compute("copy", x.shape, lambda *at: cast(x(*at), DType(x.stored)), order)
        return replace(result, declared=x.declared)

    def widened(self, x: Tensor) -> Tensor:
        """`x` in a buffer of its `dtype`."""
        return replace(self.compute("widened", x.shape, x), declared=x.declared) if x.is_half else x

    def dense(self, x: Tensor) -> Tensor:
        return x if x.is_dense else self.copy(x, x.order)

    def affine(self, x: Tensor, order: Sequence[int] = ()) -> Tensor:
        """`x`, copied if its loads would divide."""
        return x if is_affine(*x.indices) else self.copy(x, order)

    def simple(self, x: Tensor) -> Tensor:
        """`x`, copied if views upon views have made its indices long."""
        return x if sum(map(nonlinear_count, x.indices)) <= _MAX_VIEW_DIVISIONS else self.copy(x)

    def routine(self, name: str, x: Tensor, axis: int, count: int) -> Tensor:
        """The first `count` results along `axis` of an algorithm in program/routines.py."""
        x = self.dense(self.widened(x))
        stored, position = x.transpose(x.order), x.order.index(axis)
        outer, inner = math.prod(stored.shape[:position]), math.prod(stored.shape[position + 1 :])
        source = Window(x.window.buffer, (outer, x.shape[axis], inner))
        stage = routine_stage(name, source.name, x.dtype, (outer, count, inner))
        result = (
            self.add(stage, "routine") if stage.size else self.constant(np.zeros(0, stage.dtype))
        )
        result = result.reshape(put(stored.shape, position, count))
        return result.transpose([x.order.index(each) for each in range(x.rank)])

    def reduce(
        self,
        name: str,
        x: Tensor,
        axes: Iterable[int],
        reducer: str = "sum",
        term: Element | None = None,
    ) -> Tensor:
        """Of `term` of each element. The reduced axes stay, with length 1."""
        chosen = {axis for axis in axes if x.shape[axis] != 1}
        if not chosen:
            return self.map("term", term, x) if term else x
        x = self.affine(x, x.order)
        stored = [axis for axis in x.order if x.shape[axis] != 1]
        reduced = [axis for axis in stored if axis in chosen]

        def element(*at: Index) -> Expression:
            inner = dict(zip(reduced, at[x.rank :], strict=True))
            value = x(*(inner.get(axis, at[axis]) for axis in range(x.rank)))
            return term(value) if term else value

        return self.compute(
            name,
            tuple(1 if axis in chosen else size for axis, size in enumerate(x.shape)),
            element,
            x.order,
            tuple(x.shape[axis] for axis in reduced),
            reducer,
            "row" if stored[-len(reduced) :] == reduced else "window",
        )

    def require_zero(self, flags: Tensor, error: str) -> None:
        """End the run with `error` unless all of these flags, bools or int32s, are 0."""
        if flags.dtype != INT32:
            flags = self.map("outside", lambda flag: cast(flag, INT32), flags)
        if (known := self.known(flags)) is not None:
            return require(equal(sum(known), 0), error)
        reducer = "sum" if is_open(flags.size) else "max"  # the maximum of no flags is not 0
        buffer = self.reduce("check", flags, range(flags.rank), reducer).window.buffer
        if buffer in self.drafts:
            self.drafts[buffer] = replace(self.drafts[buffer], error=error)
