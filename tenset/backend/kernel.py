"""A program to an object file, through TVM's LLVM code generator."""

import hashlib
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import tvm
from tvm import tirx

from tenset.backend.compiled import CompiledKernel
from tenset.backend.emit import Emitter
from tenset.backend.executable import Kernel
from tenset.backend.family import Version
from tenset.backend.targets import converts_float16, tvm_target
from tenset.errors import ProgramError
from tenset.program.dots import DOTS
from tenset.program.dtype import FLOAT32, DType
from tenset.program.expression import Expression, Load, rewrite
from tenset.program.graph import ComputeGraph, uses
from tenset.program.nest import LoopNest, loop_nest
from tenset.program.open_graph import at_sizes
from tenset.program.sharing import Usage
from tenset.program.size import magnitude, value_of
from tenset.program.steps import Steps
from tenset.program.target import Target

_MOST_EXCESS = 2  # times the iterations that a program has where it was tuned
_FEW_ITERATIONS = 1 << 16  # among which a tile that hangs over the edge would look like waste


def compile_kernel(graph: ComputeGraph, steps: Steps, target: Target) -> CompiledKernel:
    graph = graph_for(graph, target)
    return _compiled(Emitter(loop_nest(graph, steps), target), graph, f"{steps}", target)


def compile_open(
    graph: ComputeGraph,
    steps: Steps,
    target: Target,
    cores: int = 1,
    example: Sequence[int] | None = None,
    is_general: bool = False,
) -> Version:
    """For all sizes, from a program that was chosen where the parameters are `example`. Unless it
    is to be general, it may be right only where its sums are as short as they are there."""
    graph = graph_for(graph, target)
    typical = partial(value_of, values=dict(enumerate(example))) if example else magnitude
    nest = loop_nest(graph, steps, Usage(cores, typical))
    if example and not is_general:
        tuned = loop_nest(at_sizes(graph, example), steps)
        if typical(_iterations(nest)) > _MOST_EXCESS * max(_iterations(tuned), _FEW_ITERATIONS):
            raise ProgramError("with open sizes it would compute some stages many times over")
    emitter = Emitter(nest, target, typical if example and not is_general else None)
    bounds = sorted({symbol.key for stage in graph.stages for symbol in stage.symbols})
    compiled = _compiled(emitter, graph, f"{steps} {bounds} {cores} {example} {is_general}", target)
    return Version(compiled, emitter.condition)


def _iterations(nest: LoopNest) -> int:
    """An element that is stored counts for four terms of a sum."""
    return sum(
        math.prod(loop.extent for loop in each.outer_loops + each.loops)
        * (1 if each.stage.reduce_axes else 4)
        for each in nest.statements
        if each.value
    )


def _compiled(
    emitter: Emitter, graph: ComputeGraph, identity: str, target: Target
) -> CompiledKernel:
    identity = f"{graph.digest} {identity} {tvm_target(target)}"  # a library may have several
    symbol = "kernel_" + hashlib.sha256(identity.encode()).hexdigest()[:16]
    is_delicate = emitter.is_open or any(x.body and uses(x.body, *DOTS) for x in graph.stages)
    module = generate_code(emitter.function(symbol), symbol, target, is_delicate)
    # In memory: LLVM ends the process if a disk is full, and TVM takes only UTF-8 paths.
    with os.fdopen(os.memfd_create("kernel"), "rb") as file:
        module.write_to_file(f"/proc/self/fd/{file.fileno()}", "o")
        kernel = Kernel(symbol, file.read(), emitter.scratch_bytes)
    packings = tuple(emitter.buffers[stage.name].packing for stage in graph.inputs)
    return CompiledKernel(kernel, graph, packings)


def graph_for(graph: ComputeGraph, target: Target) -> ComputeGraph:
    """Where the CPU cannot widen float16, a reduction's weights are widened as they are packed.

    In a register tile, the integer instructions that do it would cost more than the products.
    """
    summed = {name for stage in graph.stages if stage.reduce_axes for name in stage.producers}
    names = {s.name for s in graph.inputs if s.is_weight and s.dtype is DType.FLOAT16} & summed
    if not names or converts_float16(target):
        return graph

    def widen(load: Load) -> Expression:
        return replace(load, dtype=FLOAT32) if load.tensor in names else load

    stages = (
        replace(stage, dtype=FLOAT32)
        if stage.name in names
        else replace(stage, body=stage.body and rewrite(stage.body, {}, widen))
        for stage in graph.stages
    )
    return replace(graph, stages=tuple(stages))


def generate_code(function: Any, symbol: str, target: Target, is_delicate: bool = False) -> Any:
    """LLVM 22 gathers the tests of a tile's rows into a vector, and may then read their signs from
    the wrong register. A fixed kernel is checked alone and would be dropped; an open one is not.
    The same pass also gets the bytes of scalar dot products wrong."""
    settings = {"fast-math-contract": True, "opt-level": 2}
    careful = {"cl-opt": ["-slp-threshold:int=9999"]} if is_delicate else {}
    options = tvm.target.Target(tvm_target(target) | settings | careful)
    module = tvm.IRModule({symbol: function.with_attr("target", options)})
    return tvm.target.codegen.build_module(tirx.transform.LowerIntrin()(module), options)
