"""A whole CUDA file for a program: its kernels, and one C function that runs and times them."""

from tenset.backend.cuda.body import Body
from tenset.backend.cuda.launch import BLOCK, GRID, buffers_of, launches_of
from tenset.backend.cuda.text import HALVES, HELPERS, TYPES
from tenset.backend.work import work_inside
from tenset.errors import ProgramError
from tenset.program.graph import ComputeGraph
from tenset.program.nest import LoopNest, loop_nest
from tenset.program.steps import Steps

_RUN = """\
#define TRY(call) if (!status) status = (call)

// `arrays` has the inputs and then the output. Returns NULL, or CUDA's message.
extern "C" const char *run(void *const *arrays, int runs, float *milliseconds) {
  cudaError_t status = cudaSuccess;
  Tensors tensors = {};
  cudaEvent_t start = 0, end = 0;
  for (int i = 0; i < TENSORS; i++) {
    TRY(cudaMalloc(&tensors.at[i], bytes[i]));
    // An element that a kernel skips must not pass on an old value.
    TRY(i < INPUTS ? cudaMemcpy(tensors.at[i], arrays[i], bytes[i], cudaMemcpyHostToDevice)
                   : cudaMemset(tensors.at[i], 0xFF, bytes[i]));
  }
  TRY(cudaEventCreate(&start));
  TRY(cudaEventCreate(&end));
  void *arguments[] = {&tensors};
  for (int i = 0; i < runs; i++) {
    TRY(cudaEventRecord(start));
    for (const Launch &each : launches)
      TRY(cudaLaunchKernel((const void *)each.kernel, each.grid, each.block, arguments, 0, 0));
    TRY(cudaEventRecord(end));
    TRY(cudaEventSynchronize(end));
    TRY(cudaEventElapsedTime(&milliseconds[i], start, end));
  }
  TRY(cudaMemcpy(arrays[INPUTS], tensors.at[INPUTS], bytes[INPUTS], cudaMemcpyDeviceToHost));
  for (void *each : tensors.at) cudaFree(each);
  if (start) cudaEventDestroy(start);
  if (end) cudaEventDestroy(end);
  return status ? cudaGetErrorString(status) : 0;
}
"""


def check_limits(nest: LoopNest) -> None:
    """Raises InstantiationError."""
    buffers = buffers_of(nest)
    for launch in launches_of(nest):
        launch.check(buffers)


def cuda_source(graph: ComputeGraph, steps: Steps) -> str:
    if len(graph.arguments) > len(graph.inputs) + 1:
        raise ProgramError("its task has several outputs, and kernels have one")
    if any(stage.dtype.is_half for stage in graph.stages):
        raise ProgramError(HALVES)
    check_limits(nest := loop_nest(graph, steps))
    buffers, launches = buffers_of(nest), launches_of(nest)
    roots = work_inside(nest, None, buffers)
    in_memory = list(dict.fromkeys([*graph.arguments, *(root.tensor for root in roots)]))
    names = {
        name: f"t{number}" for number, name in enumerate(dict.fromkeys([*in_memory, *buffers]))
    }
    sizes = (buffers[name].size * buffers[name].dtype.itemsize for name in in_memory)
    lines = [
        "#include <cuda_runtime.h>\n#include <math.h>\n#include <stdint.h>\n",
        HELPERS,
        f"enum {{ INPUTS = {len(graph.inputs)}, TENSORS = {len(in_memory)} }};",
        f"static const size_t bytes[] = {{{', '.join(map(str, sizes))}}};",
        "struct Tensors { void *at[TENSORS]; };",
        "struct Launch { void (*kernel)(Tensors); dim3 grid, block; };",
    ]
    table = []
    for number, (launch, root) in enumerate(zip(launches, roots, strict=True)):
        body = Body(launch, buffers, names).lines(root)
        lines.append(
            f"\n__global__ void __launch_bounds__({launch.threads}) "
            f"kernel{number}(Tensors tensors) {{"
        )
        for at, name in enumerate(in_memory):
            if any(f"{names[name]}[" in line for line in body):
                pointer = "const " * (name != root.tensor) + f"{TYPES[buffers[name].dtype]} *"
                lines.append(
                    f"  {pointer}__restrict__ {names[name]} = ({pointer})tensors.at[{at}];"
                )
        lines += [*(f"  {line}" for line in body), "}"]
        grid, block = (tuple(launch.sizes[axis] for axis in axes) for axes in (GRID, BLOCK))
        table.append(f"  {{kernel{number}, dim3{grid}, dim3{block}}},")
    return "\n".join([*lines, "\nstatic const Launch launches[] = {", *table, "};\n", _RUN])
