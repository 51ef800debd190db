import numpy as np

from tenset.backend.kernel import compile_kernel
from tenset.backend.targets import host_target
from tenset.measure.jit import load_kernel
from tenset.measure.reference import relative_error
from tenset.program.evaluate import evaluate

FENCE = 256  # bytes on either side of what a kernel may write


def run(task, program, inputs):
    compiled = compile_kernel(task.variants[program.variant], program.steps, host_target())
    arrays = [
        compiled.prepare(position, values, stage)
        for position, (values, stage) in enumerate(zip(inputs, task.graph.inputs, strict=True))
    ]
    dtype = np.dtype(task.graph.output.dtype)
    fenced = [
        np.full(size + 2 * FENCE, 0xFF, np.uint8)
        for size in (task.graph.output.size * dtype.itemsize, compiled.kernel.scratch_bytes)
    ]
    addresses = [array.ctypes.data for array in arrays] + [a.ctypes.data + FENCE for a in fenced]
    assert load_kernel(compiled.kernel)(*addresses) == 0
    assert all((array[:FENCE] == 0xFF).all() and (array[-FENCE:] == 0xFF).all() for array in fenced)
    output = fenced[0][FENCE:-FENCE].view(dtype).reshape(task.graph.output.shape)
    compiled.restore(output)
    return output


def error_of(task, program):
    generator = np.random.default_rng(0)
    inputs = [
        generator.uniform(-1, 1, stage.shape).astype(stage.dtype) for stage in task.graph.inputs
    ]
    return relative_error([run(task, program, inputs)], [evaluate(task.graph, inputs)])
