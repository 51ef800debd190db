"""The kinds of device. To add one, subclass Device in a file here, and give it a line below."""

import importlib
from collections.abc import Callable
from dataclasses import replace

from tenset.backend.targets import host_target, missing_features, resolve_target, with_dot_products
from tenset.errors import TensetError
from tenset.measure.device import Device, DeviceOptions, Note, silent
from tenset.program.target import Target
from tenset.system.imports import import_quickly


def _is_foreign(options: DeviceOptions) -> bool:
    return isinstance(options.target, Target) and bool(missing_features(options.target))


def _is_gpu(options: DeviceOptions) -> bool:
    return isinstance(options.target, Target) and options.target.is_gpu


def _is_absent_gpu(options: DeviceOptions) -> bool:
    if not (isinstance(options.target, Target) and options.target.is_gpu):
        return False
    from tenset.measure.gpu_trial import gpu_problem

    return bool(gpu_problem(options.target))


# The first that fits is opened, and only its module is imported.
_DEVICES: dict[str, Callable[[DeviceOptions], bool]] = {
    "ray_nodes.RayNodes": lambda options: options.ray is not None,
    "rpc.RpcServers": lambda options: (options.rpc_tracker, options.rpc_key) != (None, None),
    "absent_gpu.AbsentGpu": _is_absent_gpu,
    "gpu.Gpu": _is_gpu,
    "emulated.Emulated": _is_foreign,
    "cpu.Cpu": lambda options: True,
}


def open_device(options: DeviceOptions, note: Note = silent) -> Device:
    """Use it in a `with`."""
    places = [options.ray is not None, (options.rpc_tracker, options.rpc_key) != (None, None)]
    if all(places):
        raise TensetError("--ray and --rpc-tracker each name the machines; give only one")
    if isinstance(options.target, str) and not any(places):  # elsewhere, "native" is another CPU
        import_quickly("tvm")
        options = replace(
            options, target=resolve_target(options.target, takes_gpu=options.takes_gpu)
        )
    if options.is_quantized and not any(places):
        import_quickly("tvm")
        target = options.target if isinstance(options.target, Target) else host_target()
        options = replace(options, target=target if target.is_gpu else with_dot_products(target))
    module, name = next(path for path, fits in _DEVICES.items() if fits(options)).split(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)(options, note)
