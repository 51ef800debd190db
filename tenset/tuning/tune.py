"""The main path. Each phase takes the last one's result. What differs by mode is in the objects
that they are handed: where kernels run, in `device`; where programs come from, in `strategy`; and
what is read and written, in its `log`."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tenset.backend.executable import Executable
from tenset.backend.export import begin_check, check_exportable
from tenset.backend.targets import architecture_of, resolve_target
from tenset.errors import TensetError
from tenset.measure.device import Device, DeviceOptions
from tenset.measure.devices import open_device
from tenset.measure.reference import few_examples
from tenset.records.quantization import Quantization
from tenset.tuning.build import build_phase
from tenset.tuning.checked import check_phase
from tenset.tuning.choose import choose_phase
from tenset.tuning.imported import import_phase, is_quantized
from tenset.tuning.options import Options
from tenset.tuning.progress import Progress
from tenset.tuning.quantizing.phase import quantize_phase
from tenset.tuning.result import Result, check_result_file, reported
from tenset.tuning.run_log import RunLog
from tenset.tuning.search import search_phase
from tenset.tuning.strategy import Strategy


def tune(
    strategy: Strategy, others: Sequence[Executable] = (), quantization: Quantization | None = None
) -> tuple[Result, Executable]:
    """`others` are builds for other targets, which go in the same library. `quantization` is that
    of a file which has been quantized for them all."""
    options, progress = strategy.options, strategy.progress
    with strategy.log, _device_for(options, progress) as device:
        if not options.quantize:  # which takes long, and much memory
            device.start()
        finish_checks = _check_before_work(options, strategy.log, device)
        log = strategy.log.path
        if options.quantize:
            options, quantization = quantize_phase(options, device.threads, progress, log)
        options = _with_few_examples(options, progress)
        with import_phase(options, device, progress, log, strategy.begin) as imported:
            finish_checks()
            searched = search_phase(imported, strategy, device, quantization)
            chosen = choose_phase(searched, strategy, device)
            with build_phase(chosen, device, options.output, others) as built:
                checked = check_phase(built, device, options.started)
    return reported(checked, built.output, strategy, device.threads), built.shipped


def _with_few_examples(options: Options, progress: Progress) -> Options:
    """Each is run several times, and hundreds may have been given to calibrate on."""
    given, few = options.example_input, few_examples(options.example_input)
    if len(few) < len(given):
        progress.note(f"Tuning and checking use {len(few)} of the {len(given)} examples")
    return replace(options, example_input=few)


def _device_for(options: Options, progress: Progress) -> Device:
    timeouts = options.build_timeout, options.run_timeout
    where = options.rpc_tracker, options.rpc_key
    wanted = DeviceOptions(options.target, options.threads, *timeouts, *where)
    wanted = replace(wanted, is_quantized=bool(options.quantize) or is_quantized(options))
    wanted = replace(wanted, takes_gpu=True)
    return open_device(wanted, progress.note)


def _check_before_work(options: Options, log: RunLog, device: Device) -> Callable[[], None]:
    """So that minutes of search do not end at what could have been known at the start. It returns
    what is left to check, once the workers are busy."""
    if options.target_host and (
        architecture_of(resolve_target(options.target_host)) != architecture_of(device.target)
    ):
        raise TensetError("--target-host names another architecture than --target; leave it out")
    if options.result_file:
        check_result_file(options.result_file)
    if options.trials:
        device.require_timing("add --n-trials 0 to compile without measuring")
        log.reserve()
    if options.output and not (options.trials or options.quantize):  # the work is brief
        return begin_check(options.output, device.target, device.builders)
    if options.output:
        check_exportable(options.output, device.target)
    return lambda: None
