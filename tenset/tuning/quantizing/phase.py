"""Before phase 1, with --quantize: write the quantized file, which the other phases then tune."""

import copy
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx

from tenset.errors import TensetError
from tenset.frontend.nodes import has_quantized_nodes
from tenset.frontend.source import ModelSource
from tenset.measure.reference import open_reference
from tenset.records.quantization import CALIBRATION, EXAMPLES, HELD_OUT, RANDOM, Quantization
from tenset.records.task_file import read_task_file, task_file_of
from tenset.system.files import printable, temporary_folder
from tenset.system.memory import trim_heap
from tenset.tuning.imported import model_source
from tenset.tuning.options import Options
from tenset.tuning.progress import Progress
from tenset.tuning.quantizing import int4, int8
from tenset.tuning.quantizing.cost import layer_costs, output_costs
from tenset.tuning.quantizing.examples import Examples, digest_of_examples, examples_for
from tenset.tuning.quantizing.float_model import FloatModel, prepared
from tenset.tuning.quantizing.graphs import all_nodes
from tenset.tuning.quantizing.lines import cost_lines, warning_lines
from tenset.tuning.quantizing.quiet import quietly
from tenset.tuning.quantizing.saved import Note, check_ours, digest_of, note_in, save

_LAYER_EXAMPLES, _WORST_LAYERS = 4, 10


def quantize_phase(
    options: Options, threads: int, progress: Progress, log: Path | None = None
) -> tuple[Options, Quantization]:
    """The options with which to tune the file, and its cost. `log` is the one that will be read."""
    path = options.quantized_file
    check_ours(path)
    with model_source(options) as source:
        if options.model is None and not options.is_file:  # it was built in that shape
            options = replace(options, input_shape={}, batch_size=None)
        model = source.load()
        if has_quantized_nodes(model):
            raise TensetError(
                f"{source.name}: is quantized already; leave out --quantize, "
                "or name the float model"
            )
        with quietly(f"{source.name}: cannot be quantized"):
            digests = digest_of(model), digest_of_examples(options.example_input)
        if earlier := _earlier(options, digests, log):
            file, note = earlier
            progress.note(f"Using {file}, which an earlier run quantized")
            quantization = replace(note.quantization, file=printable(str(path)))
            if file != path:
                save(onnx.load(file), path, note._replace(quantization=quantization))
        else:
            _keep_calibration(options)
            with temporary_folder(source.name) as folder:
                model, quantization = _quantized(model, source, options, folder, threads, progress)
            if path.exists():
                progress.note(f"Replacing {path}, which an earlier run quantized")
            save(model, path, Note(*digests, quantization))
    del model
    trim_heap()
    for line in cost_lines(quantization):
        progress.say(line)
    for line in warning_lines(quantization):
        progress.note(line)
    return replace(
        options, network=str(path), model=None, quantize=None, keep_float=()
    ), quantization


def _earlier(
    options: Options, digests: tuple[str, str], log: Path | None
) -> tuple[Path, Note] | None:
    """A run that reads a log goes on with that log's file, unless it is asked for another. So
    leaving out the examples does not put random scales in the place of calibrated ones."""
    if not (options.continue_tuning or options.eval_only):
        return None
    files = [options.quantized_file]
    if log and task_file_of(log).exists():
        logged = read_task_file(task_file_of(log)).quantization
        files += [Path(logged.file)] if logged else []
    for file in files:
        if (
            (note := note_in(file))
            and (note.float_digest, note.quantization.type) == (digests[0], options.quantize)
            and digests[1] in ("", note.examples_digest)
            and set(options.keep_float) in (set(), set(note.quantization.keep_float))
        ):
            return file, note
    return None


def _keep_calibration(options: Options) -> None:
    """A run that only goes on with a log must not put random scales in the place of real ones."""
    if (options.continue_tuning or options.eval_only) and not options.example_input:
        note = note_in(options.quantized_file)
        if note and note.quantization.calibrated_on == EXAMPLES:
            raise TensetError(
                f"{options.quantized_file}: is of another float model or --keep-float, so it must "
                "be calibrated again; give --example-input"
            )


def _quantized(
    model: onnx.ModelProto,
    source: ModelSource,
    options: Options,
    folder: Path,
    threads: int,
    progress: Progress,
) -> tuple[onnx.ModelProto, Quantization]:
    name, kind = source.name, str(options.quantize)
    # A session holds a copy of the weights, so none is kept.
    open_float = partial(source.open, lambda each: open_reference(each, threads, name))
    examples = examples_for(model, name, options, open_float())
    calibrating, measured = examples.divided() if kind == "int8" else (None, examples.at_most())
    measured_on = RANDOM if examples.is_random else EXAMPLES if calibrating is None else HELD_OUT
    if calibrating and not measured:
        measured, measured_on = calibrating, RANDOM if examples.is_random else CALIBRATION
    with quietly(f"{name}: cannot be quantized"):
        opset = int4.OPSET if calibrating is None else int8.OPSET
        model = model if source.path else copy.deepcopy(model)  # the source keeps that one
        float_model = prepared(model, name, opset, options.keep_float, folder, threads)
        if calibrating is None:
            progress.note(f"Quantizing the weights of {name} to int4")
            model, layers = int4.quantized(float_model)
        else:
            _announce(name, calibrating, progress)
            model, layers = int8.quantized(float_model, calibrating)
        if not layers:
            raise _nothing_to_quantize(name, kind, float_model)
        outputs = output_costs(open_float(), model, float_model, measured)
        worst = layer_costs(model, layers, float_model, measured.at_most(_LAYER_EXAMPLES))
    return model, Quantization(
        type=kind,
        file=printable(str(options.quantized_file)),
        layers=len(layers),
        keep_float=[*map(printable, options.keep_float)],
        calibrated_on=None if calibrating is None else RANDOM if examples.is_random else EXAMPLES,
        calibration_examples=len(calibrating or ()),
        measured_on=measured_on,
        measured_examples=len(measured),
        outputs=outputs,
        worst_layers=worst[:_WORST_LAYERS],
    )


def _announce(name: str, calibrating: Examples, progress: Progress) -> None:
    count = len(calibrating)
    if not count:
        raise TensetError(
            f"{name}: takes none of the random inputs that were tried, and int8 needs some to "
            "calibrate on; give real ones with --example-input"
        )
    what = "RANDOM numbers" if calibrating.is_random else f"{count} example{'s' * (count != 1)}"
    progress.note(f"Quantizing {name} to int8, calibrating on {what}")


def _nothing_to_quantize(name: str, kind: str, float_model: FloatModel) -> TensetError:
    graph = float_model.outline.graph
    outer = {node.name for node in graph.node}
    inner = {node.op_type for node in all_nodes(graph) if node.name not in outer}
    what, fix = "convolution or dense layer", "leave out --quantize"
    if float_model.kept:
        return TensetError(
            f"{name}: --keep-float leaves no layer to quantize; keep fewer, or {fix}"
        )
    if kind == "int4":
        what = "dense layer"
        if any(node.op_type == "Conv" for node in graph.node):
            fix = "use --quantize int8, which takes convolutions"
    elif inner & {"MatMul", "Gemm", "Conv"}:
        what += " outside its branches and loops"
        fix = "try --quantize int4, which goes into them"
    return TensetError(f"{name}: has no {what} with float weights to quantize to {kind}; {fix}")
