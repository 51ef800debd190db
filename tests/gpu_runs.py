"""Run a GPU's programs in the tests' own process, under the `gpu` or the `mock_gpu` fixture."""

from tenset.backend.cuda.nvcc import compile_kernel
from tenset.measure.example import Example
from tenset.measure.gpu_requests import seconds_in
from tenset.measure.gpu_trial import ask_here, gpu_target, trial_of
from tenset.program.machine import machine_of
from tenset.program.operators.variants import task_of
from tenset.program.target import parse_target
from tests.models_for_tests import main_task

SM_90 = parse_target("cuda -arch=sm_90")
H100 = machine_of(SM_90, 1)


def gpu_task(inputs, body, **weights):
    return task_of(main_task(inputs, body, **weights).graph, is_for_gpu=True)


def run(compiled, graph, inputs, output):
    """`graph` is the task's own."""
    prepared = map(compiled.prepare, range(len(inputs)), inputs, graph.inputs)
    seconds_in(ask_here(trial_of(compiled), [*prepared, output]))
    return output


def error_of(graph, steps, variant=None, given=None):
    example = Example(graph, given)
    run(
        compile_kernel(variant or graph, steps, gpu_target()), graph, example.inputs, example.output
    )
    return example.error()
