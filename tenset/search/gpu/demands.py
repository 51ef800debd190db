"""What one block of a kernel asks of its multiprocessor, counted from the kernel's loops.

Each load and store is worked out for the block's threads, which gives the banks of shared memory
and the sectors of global memory that it touches.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tenset.backend.cuda.body import is_fetched_ahead, is_unrolled, own_parts
from tenset.backend.cuda.joins import join_of
from tenset.backend.cuda.launch import BLOCK, GRID, VECTOR, Launch, reduction_threads
from tenset.backend.cuda.vectors import is_vector, lane_of
from tenset.backend.storage import Buffer
from tenset.backend.work import Work
from tenset.program.dtype import FLOAT64
from tenset.program.expression import Expression, Load, Operation, loads, walk
from tenset.program.gpus import WARP
from tenset.program.index import Index, Variable, nonlinear_count
from tenset.program.operations import MATH
from tenset.program.steps import Annotation, Scope

_BANKS, _SECTOR_BYTES, _LINE_BYTES = 32, 32, 128
_INSTRUCTIONS = {**dict.fromkeys(MATH, 16), "abs": 1, "pow": 60, "div": 8, "product": 0, "pick": 0}
_DIVISION_INSTRUCTIONS = 3  # of an index, by a constant
_OPERAND_REGISTERS = {Scope.GLOBAL: 96, Scope.SHARED: 28}  # at most
_LOADS_IN_FLIGHT = 32  # of one thread
_SPARE_REGISTERS, _FETCH_REGISTERS = 28, 2  # for addresses; and more for each fetched vector


@dataclass
class Demands:
    instructions: float = 0  # of all warps
    multiplies: float = 0  # those of them that compute with floats
    doubles: float = 0  # and those with float64
    path: float = 0  # the instructions of the busiest warp
    wavefronts: float = 0  # cycles of L1, which is shared memory too
    l2_bytes: float = 0
    waits: float = 0  # for global memory, one after another
    covered_waits: float = 0  # those that the block's own arithmetic can overlap
    barriers: float = 0
    code: float = 0  # instructions, each counted once
    registers: float = _SPARE_REGISTERS
    operand_registers: float = 0  # more, that nvcc takes to load early if a block leaves them
    tensors: set[str] = field(default_factory=set)  # in global memory


def demands_of(launch: Launch, root: Work, buffers: Mapping[str, Buffer]) -> Demands:
    counter = _Counter(launch, buffers)
    counter.add(root, [], [], is_ahead=False)
    counter.demands.registers += launch.used_bytes(buffers)[Scope.LOCAL] / 4
    return counter.demands


def _count(parts: Sequence[Variable]) -> int:
    return math.prod(part.extent for part in parts)


class _Counter:
    def __init__(self, launch: Launch, buffers: Mapping[str, Buffer]) -> None:
        self._launch, self._buffers, self.demands = launch, buffers, Demands()
        shape = [launch.sizes[axis] for axis in reversed(BLOCK)]
        positions = np.unravel_index(np.arange(launch.threads), shape)
        self._positions = dict(zip(reversed(BLOCK), positions, strict=True))
        self._threads: dict[Variable, np.ndarray] = {}  # what each thread has for a bound loop

    def add(self, work: Work, rolled: list[Variable], flat: list[Variable], is_ahead: bool) -> None:
        """`rolled` and `flat` are the turns of the loops around it: real ones, and unrolled."""
        launch, demands, rolled, flat = self._launch, self.demands, list(rolled), list(flat)
        for depth, loop in enumerate(work.loops):
            parts = [part for part in loop.parts if part.extent > 1]
            if loop.annotation in BLOCK:
                rest = np.minimum(self._positions[Annotation(loop.annotation)], loop.extent - 1)
                for part in reversed(parts):
                    rest, self._threads[part] = np.divmod(rest, part.extent)
            elif loop.annotation not in GRID:
                is_flat = loop.annotation == Annotation.VTHREAD or is_unrolled(work, depth)
                (flat if is_flat else rolled).extend(parts)
            fetches_ahead = is_fetched_ahead(launch, work, depth)
            scopes = [launch.scope(each.statement) for each in work.inside[depth]]
            demands.barriers += 2 * _count(rolled) * (Scope.SHARED in scopes)
            waits = []
            for each, scope in zip(work.inside[depth], scopes, strict=True):
                before = demands.waits, demands.covered_waits
                self.add(each, rolled, flat * (scope == Scope.LOCAL), fetches_ahead)
                if scope == Scope.SHARED:  # their loads are on their way together
                    waits.append((demands.waits - before[0], demands.covered_waits - before[1]))
                    demands.waits, demands.covered_waits = before
            demands.waits += max(waits, default=(0, 0))[0]
            demands.covered_waits += max(waits, default=(0, 0))[1]
        self._add_store(work, rolled, flat, is_ahead)

    def _add_store(
        self, work: Work, rolled: list[Variable], flat: list[Variable], is_ahead: bool
    ) -> None:
        launch, demands, lane = self._launch, self.demands, lane_of(work)
        threads = launch.threads
        if launch.scope(work.statement) != Scope.LOCAL:
            threads = math.prod(x.extent for x in work.loops if x.annotation in BLOCK)
        warps, turns, stores = -(-threads // WARP), _count(rolled), _count(flat)
        floats, doubles, tests = _operations(work.value)
        vectors = stores / (lane.extent if lane else 1)
        body = stores * (floats + doubles) + vectors * (tests + len(work.guards) / 2)
        store, fetched = Load(work.tensor, (work.offset,), work.statement.stage.dtype), 0.0
        operands = {Scope.GLOBAL: 0.0, Scope.SHARED: 0.0}  # elements that a turn loads
        for access in dict.fromkeys([store, *loads(work.value)]):
            statement = launch.statements.get(access.tensor)
            scope = launch.scope(statement) if statement else Scope.GLOBAL
            if scope != Scope.LOCAL:
                count, others = self._add_access(access, scope, rolled, flat, lane, threads)
                body += count + others
                operands[scope] += _count(_moving(access, flat)) * (access != store)
                fetched += count * (scope == Scope.GLOBAL and access != store)
        demands.instructions += warps * turns * (body + 3 * bool(rolled))
        demands.multiplies += warps * turns * stores * floats
        demands.doubles += warps * turns * stores * doubles
        demands.path += turns * body
        demands.code += body
        waits = turns * math.ceil(fetched / _LOADS_IN_FLIGHT)
        if is_ahead:
            demands.waits, demands.covered_waits = (
                demands.waits + 1,
                demands.covered_waits + turns - 1,
            )
            demands.registers += _count(own_parts(work)) + fetched * _FETCH_REGISTERS
        else:
            demands.waits += waits
            held = sum(min(count, _OPERAND_REGISTERS[each]) for each, count in operands.items())
            demands.operand_registers = max(demands.operand_registers, held)
        if reduction_threads(work.statement):
            self._add_join(work)

    def _add_join(self, work: Work) -> None:
        launch, demands, join = self._launch, self.demands, join_of(self._launch, work.statement)
        warps = -(-launch.threads // WARP)
        readers = warps if join.is_for_all else -(-warps // join.parts)
        shuffles = join.results * math.log2(join.shuffled)
        reads = float(join.results * join.parts * (join.parts > 1))
        moves = warps * (shuffles + join.results * (join.parts > 1)) + readers * reads
        turns = join.results / launch.joined_at_once(work.statement)
        if join.is_spread:
            reads = reads / min(join.parts, join.results / turns) + 2 * join.results
        demands.wavefronts += moves
        demands.instructions += 2 * moves
        demands.path += 12 * shuffles + 3 * reads  # each shuffle waits for the one before
        demands.code += 2 * (shuffles + reads)
        if join.parts > 1:
            demands.barriers += (2 + join.is_spread) * turns

    def _add_access(
        self,
        access: Load,
        scope: Scope,
        rolled: list[Variable],
        flat: list[Variable],
        lane: Variable | None,
        threads: int,
    ) -> tuple[float, float]:
        """Returns its instructions in one turn, and those that work out its addresses."""
        offset, item_bytes = _known_part(access.indices[0]), access.dtype.itemsize
        moving = _moving(access, flat)
        width = lane.extent if lane and is_vector(offset, lane) else 1
        if scope == Scope.SHARED and width == 1:  # nvcc joins neighbours there by itself
            runs = (part for part in moving if offset.stride(part) == 1)
            width = max((math.gcd(part.extent, VECTOR) for part in runs), default=1)
        count, turns = _count(moving) / width, _count(rolled)
        values = {x: self._threads.get(x, 0) for x in offset.variables}
        places = (offset.evaluate(values) + np.zeros(self._launch.threads, int))[:threads]
        places, warps = places * item_bytes, -(-threads // WARP)
        first = places[:WARP].tolist()
        if scope == Scope.SHARED:
            cycles = _bank_cycles(first, width)
        else:
            cycles = max(len({x // _LINE_BYTES for x in first}), width * (len({*first}) > 8))
            sectors = len(np.unique(places // _SECTOR_BYTES)) / width
            for part in (*moving, *(x for x in rolled if x in offset.variables)):
                step = abs(offset.stride(part) or 1) * item_bytes
                sectors *= max(
                    part.extent * min(step / _SECTOR_BYTES, 1), 1, width * (part == lane)
                )
            self.demands.tensors.add(access.tensor)
            most = self._buffers[access.tensor].size * item_bytes
            self.demands.l2_bytes += min(sectors * _SECTOR_BYTES, max(most, _SECTOR_BYTES))
        self.demands.wavefronts += warps * turns * count * cycles
        divisions = nonlinear_count(offset) * _DIVISION_INSTRUCTIONS * (scope == Scope.GLOBAL)
        return count, count * min(divisions, 4 * _DIVISION_INSTRUCTIONS) / 2


def _moving(access: Load, parts: Sequence[Variable]) -> list[Variable]:
    used = _known_part(access.indices[0]).variables
    return [part for part in parts if part in used]


def _known_part(offset: Expression) -> Index:
    """A gather is taken to read whole rows."""
    return next((node for node in reversed([*walk(offset)]) if isinstance(node, Index)), Index())


def _bank_cycles(addresses: list[int], width: int) -> int:
    """A warp's wide loads are served a part at a time, or two where neighbours read the same."""
    is_paired = width > 1 and any(
        all(x == addresses[min(at ^ gap, len(addresses) - 1)] for at, x in enumerate(addresses))
        for gap in (1, 2)
    )
    lanes, cycles = min(WARP // width * (1 + is_paired), WARP), 0
    for start in range(0, len(addresses), lanes):
        banks = [
            word % (_BANKS // width)
            for word in {x // 4 // width for x in addresses[start:][:lanes]}
        ]
        cycles += max(map(banks.count, banks))
    return cycles


def _operations(value: Expression) -> tuple[float, float, float]:
    """For one element: instructions on floats, on float64, and on indices and tests."""
    counts = [0.0, 0.0, 0.0]
    seen: set[Expression] = set()

    def add(node: Expression, share: float) -> None:
        if isinstance(node, Operation) and node not in seen:
            seen.add(node)
            kind = 1 if node.dtype == FLOAT64 else 0 if node.dtype.is_float else 2
            counts[2 if node.name == "if" else kind] += share * _INSTRUCTIONS.get(node.name, 1)
            choices = len(node.operands) - 1 if node.name == "pick" else 1
            for operand in node.operands:
                add(operand, share / choices)

    add(value, 1)
    return counts[0], counts[1], counts[2]
