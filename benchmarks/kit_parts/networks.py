"""One network's part of a kit: its seeded weights, its reference, and its libraries' kernels."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path

import numpy as np
import onnx

import tenset
from tenset.backend.compiled import CompiledKernel
from tenset.backend.export import library_parts
from tenset.backend.storage import aligned
from tenset.backend.targets import architecture_of, required_features
from tenset.errors import TensetError
from tenset.frontend.importer import import_network
from tenset.frontend.onnx_runtime import open_session
from tenset.measure.device import PATIENT_BUILD_SECONDS, DeviceOptions
from tenset.measure.devices import open_device
from tenset.measure.reference import example_inputs
from tenset.program.target import Target
from tenset.tuning.choose import choose_phase
from tenset.tuning.imported import Imported, import_phase, tasks_of, usable_tasks
from tenset.tuning.options import Options
from tenset.tuning.progress import Progress
from tenset.tuning.run_log import log_for
from tenset.tuning.search import search_phase
from tenset.tuning.strategy import Strategy

from .gpu_networks import GpuWish, pack_for_gpu
from .peer_graphs import torch_graph, with_external_weights
from .portable.weights import Arrays, digest_of, seeded_values
from .recipes import Recipes, neutralize_folded_scales, seeded_tensors, with_values


def pack_network(
    kit: Path,
    name: str,
    model: onnx.ModelProto,
    targets: Mapping[str, Target],
    core_counts: Sequence[int],
    seed: int,
    say: Callable[[str], None],
    gpu: GpuWish | None,
) -> dict:
    """Returns its entry in kit.json. The model's large weights are replaced."""
    folder, arrays = kit / "networks" / name, Arrays(kit)
    folder.mkdir(parents=True)
    neutralize_folded_scales(model)
    seeded = seeded_tensors(model)
    values = seeded_values(seeded, seed)
    skeleton = with_external_weights(model, seeded)
    (folder / "model.onnx").write_bytes(skeleton.SerializeToString())
    (folder / "torch.json").write_text(json.dumps(torch_graph(skeleton, arrays)))
    recipes = Recipes(skeleton, seeded, values, arrays)
    model, builds = with_values(skeleton, seeded, values), {}
    # A run takes the first that its CPU can run.
    by_width = sorted(targets.items(), key=lambda each: -len(required_features(each[1])))
    for number, (target_name, target) in enumerate(by_width):
        libraries = []
        for cores in core_counts:
            say(f"Building {name} for {target_name}, {cores} core{'s' * (cores > 1)}")
            imported, kernels = _built(name, model, target, cores, seed)
            executable = imported.executable(kernels, target)
            (place := folder / f"target{number}-cores{cores}").mkdir()
            for part, content in library_parts(executable).items():
                (place / part).write_bytes(content)
            by_digest = {t.graph.digest: k for t, k in zip(imported.tasks, kernels, strict=True)}
            weights = {
                "size_bytes": aligned(executable.weights_bytes),
                "recipes": recipes.of(imported.network, by_digest, executable),
            }
            (place / "weights.json").write_text(json.dumps(weights))
            libraries.append({"cores": cores, "folder": place.name})
        builds[target_name] = {
            "target": str(target),
            "architecture": architecture_of(target),
            "libraries": libraries,
        }
    network = import_network(model, name, unrolls=True, joins=False, merges_siblings=True)
    tasks = usable_tasks(network, tasks_of(network, is_for_gpu=True))
    if gpu:
        say(f"Choosing {gpu.candidates} programs for each of {name}'s tasks on a GPU")
        pack_for_gpu(folder / "gpu", name, network, tasks, recipes, arrays, gpu, seed)
    inputs = example_inputs(network.inputs, None, seed, network.index_limits)
    feed = {port.name: array for port, array in zip(network.inputs, inputs, strict=True)}
    outputs: list[np.ndarray] = open_session(model, 1).run(None, feed)
    return {
        "seeded": seeded,
        "weights_digest": digest_of(values),
        "flops": sum(task.graph.flops * task.calls for task in tasks),
        "has_gpu_programs": bool(gpu),
        "inputs": {port: arrays.put(array) for port, array in feed.items()},
        "outputs": [arrays.put(array) for array in outputs],
        "targets": builds,
    }


def options_for(network: str, **given: object) -> Options:
    """Those of `tune --n-trials 0`."""
    parameters = inspect.signature(tenset.compile).parameters
    names = {field.name for field in fields(Options)}
    flags = {key: each.default for key, each in parameters.items() if key in names}
    flags |= {"input_shape": {}, "input_value": {}, "example_input": [], "model": None}
    return Options(**flags | {"network": network, "n_trials": 0} | given)


def _built(
    name: str, model: onnx.ModelProto, target: Target, cores: int, seed: int
) -> tuple[Imported, list[CompiledKernel]]:
    """The first three phases of `tune --n-trials 0`, which check the import and each kernel."""
    options = options_for(name, model=model, target=str(target), threads=cores, seed=seed)
    progress = Progress()
    strategy = Strategy(options, log_for(options, progress), progress)
    with (
        open_device(DeviceOptions(target, cores)) as device,
        import_phase(options, device, progress) as imported,
    ):
        chosen = choose_phase(search_phase(imported, strategy, device), strategy, device)
        kernels = [each.kernel for each in chosen.winners]
        if device.kernel_target != target:  # they were built for this CPU, to be checked
            programs = [(each.kernel.graph, each.program.steps) for each in chosen.winners]
            results = device.build(programs, target, PATIENT_BUILD_SECONDS)
            if failed := [each.message for each in results if not each.compiled]:
                raise TensetError(f"{name} does not compile for {target} ({failed[0]})")
            kernels = [each.compiled for each in results]
    return chosen.imported, kernels
