"""Compile a network in this process, with random schedules in place of a search."""

from tenset.backend.family import Family
from tenset.backend.kernel import compile_kernel, compile_open
from tenset.backend.link import link
from tenset.backend.link_open import link_open
from tenset.backend.targets import host_target, missing_features, resolve_target
from tenset.measure.jit import run_in_process
from tenset.program.machine import machine_of
from tenset.search.space import Space
from tenset.tuning.imported import tasks_of, usable_tasks
from tenset.tuning.open_tasks import OpenTasks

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


def _family(graph, points, target, seed):
    versions = []
    for point in points[:1]:
        variant, steps = Space(point.task, machine_of(target, 2), seed).sample().program
        version = compile_open(point.variants[variant], steps, target, 2, point.sizes)
        versions.append(version._replace(condition=version.condition * point.condition))
    if all(version.condition != 1 for version in versions):
        versions.append(compile_open(graph, (), target))
    return Family(graph.output.name, tuple(versions))


def linked(network, target, seed=0, sample=None):
    """A network that is not fixed has its schedules drawn at the sizes of the `sample` inputs."""
    kernels = {}
    if not network.is_fixed:
        points = OpenTasks(network, [] if sample is None else [sample]).points
        families = {graph: _family(graph, own, target, seed) for graph, own in points.items()}
        return link_open(network, families, target)
    for task in usable_tasks(network, tasks_of(network)):
        variant, steps = Space(task, machine_of(target, 2), seed).sample().program
        kernels[task.graph.digest] = compile_kernel(task.variants[variant], steps, target)
    return link(network, kernels, dict.fromkeys(kernels, "kernel"), target)


def compiled(network, lanes, seed=0, sample=None):
    """A function of the list of inputs. `lanes` may also be a target."""
    return run_in_process(linked(network, TARGETS.get(lanes, lanes), seed, sample))
