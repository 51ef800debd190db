"""Compile a network in this process, with random schedules in place of a search."""

from tenset.backend.kernel import compile_kernel
from tenset.backend.link import link
from tenset.backend.targets import host_target, missing_features, resolve_target
from tenset.measure.jit import run_in_process
from tenset.program.machine import machine_of
from tenset.search.space import Space
from tenset.tuning.imported import tasks_of, usable_tasks

_X86 = [
    resolve_target(f"llvm -mtriple=x86_64-linux-gnu -mcpu={cpu}")
    for cpu in ("x86-64", "haswell", "skylake-avx512")
]
# By lanes: those that this host can run. The first has no fused multiply-add.
TARGETS = {
    machine_of(target, 1).lanes: target
    for target in (host_target(), *_X86)
    if not missing_features(target)
}


def compiled(network, lanes, seed=0):
    """A function of the list of inputs."""
    target, kernels = TARGETS[lanes], {}
    for task in usable_tasks(network, tasks_of(network)):
        variant, steps = Space(task, machine_of(target, 2), seed).sample().program
        kernels[task.graph.digest] = compile_kernel(task.variants[variant], steps, target)
    return run_in_process(link(network, kernels, dict.fromkeys(kernels, "kernel"), target))
