"""CUDA files for a program: its kernels, and for people a C function that runs and times them."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tenset.backend.cuda.body import Body, read_ahead
from tenset.backend.cuda.launch import BLOCK, GRID, Launch, buffers_of, launches_of
from tenset.backend.cuda.lines import Lines, block
from tenset.backend.cuda.routines import routine
from tenset.backend.cuda.text import HALVES, HELPERS, TYPES
from tenset.backend.storage import Buffer
from tenset.backend.work import Work, work_inside
from tenset.errors import ProgramError
from tenset.program.graph import ComputeGraph
from tenset.program.nest import LoopNest, loop_nest
from tenset.program.steps import Steps

_INCLUDES = "#include <cuda_runtime.h>\n#include <math.h>\n#include <stdint.h>\n"
_ROUTINE_THREADS = 128
_RUN = """\
#define TRY(call) if (!status) status = (call)

// `arrays` has the inputs and then the output. Returns NULL, or CUDA's message.
extern "C" const char *run(void *const *arrays, int runs, float *milliseconds) {
  cudaError_t status = cudaSuccess;
  void *tensors[TENSORS] = {}, *arguments[TENSORS];
  cudaEvent_t start = 0, end = 0;
  for (int i = 0; i < TENSORS; i++) {
    TRY(cudaMalloc(&tensors[i], bytes[i]));
    // An element that a kernel skips must not pass on an old value.
    TRY(i < INPUTS ? cudaMemcpy(tensors[i], arrays[i], bytes[i], cudaMemcpyHostToDevice)
                   : cudaMemset(tensors[i], 0xFF, bytes[i]));
  }
  TRY(cudaEventCreate(&start));
  TRY(cudaEventCreate(&end));
  for (int i = 0; i < runs; i++) {
    TRY(cudaEventRecord(start));
    for (const Launch &each : launches) {
      for (int at = 0; at < TENSORS; at++) arguments[at] = &tensors[each.tensors[at]];
      TRY(cudaLaunchKernel(each.kernel, each.grid, each.block, arguments, 0, 0));
    }
    TRY(cudaEventRecord(end));
    TRY(cudaEventSynchronize(end));
    TRY(cudaEventElapsedTime(&milliseconds[i], start, end));
  }
  TRY(cudaMemcpy(arrays[INPUTS], tensors[INPUTS], bytes[INPUTS], cudaMemcpyDeviceToHost));
  for (void *each : tensors) cudaFree(each);
  if (start) cudaEventDestroy(start);
  if (end) cudaEventDestroy(end);
  return status ? cudaGetErrorString(status) : 0;
}
"""

Triple = tuple[int, ...]


class Function(NamedTuple):
    """One `__global__`."""

    grid: Triple
    block: Triple
    tensors: tuple[int, ...]  # its arguments, by their numbers
    parameters: str
    body: Lines


class Kernels(NamedTuple):
    """Of one program, in the order in which they run."""

    functions: list[Function]
    tensor_bytes: list[int]  # the graph's arguments, and then what one kernel leaves for another

    def source(self, prefix: str) -> str:
        """Each function is called `prefix` and its number."""
        lines = [_INCLUDES, HELPERS]
        for number, each in enumerate(self.functions):
            name, threads = f"{prefix}{number}", math.prod(each.block)
            head = f'extern "C" __global__ void __launch_bounds__({threads}, 1) {name}'
            meets = any("_sync" in line for line in each.body)
            lines += block(f"{head}({each.parameters})", each.body)
            lines += [f"ENTRY({name}, {threads}, {int(meets)})", ""]
        return "\n".join(lines)


class Lowered(NamedTuple):
    launches: list[Launch]
    roots: tuple[Work, ...]  # one for each
    buffers: dict[str, Buffer]


def check_limits(nest: LoopNest) -> tuple[list[Launch], dict[str, Buffer]]:
    """Raises InstantiationError."""
    buffers = buffers_of(nest, launches := launches_of(nest))
    for launch in launches:
        launch.check(buffers)
    return launches, buffers


def lowered(graph: ComputeGraph, steps: Steps) -> Lowered:
    launches, buffers = check_limits(nest := loop_nest(graph, steps))
    return Lowered(launches, work_inside(nest, None, buffers), buffers)


def kernels_of(graph: ComputeGraph, steps: Steps) -> Kernels:
    if len(graph.arguments) > len(graph.inputs) + 1:
        raise ProgramError("its task has several outputs, and kernels have one")
    if any(stage.dtype.is_half for stage in graph.stages):
        raise ProgramError(HALVES)
    launches, roots, buffers = lowered(graph, steps)
    in_memory = list(dict.fromkeys([*graph.arguments, *(root.tensor for root in roots)]))
    names = {name: f"t{at}" for at, name in enumerate(dict.fromkeys([*in_memory, *buffers]))}

    def functions() -> Iterator[Function]:
        for launch, root in zip(launches, roots, strict=True):
            grid, threads, body = _body(graph, launch, root, buffers, names)
            used = set(re.findall(r"\bt\d+\b", "\n".join(body)))
            tensors = {at: name for at, name in enumerate(in_memory) if names[name] in used}
            # nvcc moves a load that it knows to be constant past a barrier, to where it is used.
            ahead = set(read_ahead(launch, root))
            parameters = (
                f"{'const ' * (x != root.tensor)}{TYPES[buffers[x].dtype]} *"
                f"{'__restrict__ ' * (x not in ahead)}{names[x]}"
                for x in tensors.values()
            )
            yield Function(grid, threads, tuple(tensors), ", ".join(parameters), body)

    sizes = [buffers[name].size * buffers[name].dtype.itemsize for name in in_memory]
    return Kernels([*functions()], sizes)


def _body(
    graph: ComputeGraph,
    launch: Launch,
    root: Work,
    buffers: Mapping[str, Buffer],
    names: Mapping[str, str],
) -> tuple[Triple, Triple, Lines]:
    """With its grid and its block."""
    if not (stage := root.statement.stage).routine:
        grid, threads = (tuple(launch.sizes[axis] for axis in axes) for axes in (GRID, BLOCK))
        return grid, threads, Body(launch, buffers, names).lines(root)
    (source,) = graph.inputs
    jobs, lines = routine(stage, source, names[source.name], names[stage.name])
    job = f"const int job = blockIdx.x * {_ROUTINE_THREADS} + threadIdx.x;"
    body = [job, *block(f"if (job < {jobs})", lines)]
    return (-(-jobs // _ROUTINE_THREADS), 1, 1), (_ROUTINE_THREADS, 1, 1), body


def cuda_source(graph: ComputeGraph, steps: Steps) -> str:
    """A whole file, which needs only nvcc."""
    functions, sizes = kernels = kernels_of(graph, steps)
    table = (
        f"  {{(const void *)kernel{number}, dim3{each.grid}, dim3{each.block}, "
        f"{{{', '.join(map(str, each.tensors))}}}}},"
        for number, each in enumerate(functions)
    )
    lines = [
        kernels.source("kernel"),
        f"enum {{ INPUTS = {len(graph.inputs)}, TENSORS = {len(sizes)} }};",
        f"static const size_t bytes[] = {{{', '.join(map(str, sizes))}}};",
        "struct Launch { const void *kernel; dim3 grid, block; int tensors[TENSORS]; };",
    ]
    return "\n".join([*lines, "static const Launch launches[] = {", *table, "};\n", _RUN])
