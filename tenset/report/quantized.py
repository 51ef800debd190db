"""The part of a tuning page about a quantized network."""

from xml.etree.ElementTree import Element

from tenset.records.quantization import Arithmetic, Quantization, percent
from tenset.records.task_file import TaskFile
from tenset.report.charts import bar
from tenset.report.markup import note, section, table, tag
from tenset.report.wording import counted


def quantized_sections(task_file: TaskFile) -> list[Element]:
    """None for a float network."""
    sections = []
    if task_file.quantization:
        sections.append(section("What quantizing cost", *_cost(task_file.quantization)))
    if task_file.arithmetic:
        sections.append(section("Integer arithmetic", *_arithmetic(task_file.arithmetic)))
    return sections


def _cost(found: Quantization) -> list[Element]:
    parts = [note(f"{counted(found.layers, 'layer')} in {found.type}: ", tag("code", found.file))]
    if found.keep_float:
        parts.append(note("Kept in float: ", tag("code", " ".join(found.keep_float))))
    if found.warning:
        parts.append(tag("p", f"{found.warning}.", class_="warning"))
    if not found.measured_examples:
        return [*parts, note("Its cost was not measured, for lack of inputs.")]
    outputs = [
        [
            each.name,
            f"{each.examples:,}",
            "–" if each.error is None else f"{each.error:.2%}",
            "–" if each.cosine is None else f"{each.cosine:.5f}",
            "–" if each.top_class_agreement is None else percent(each.top_class_agreement),
        ]
        for each in found.outputs
    ]
    parts += [
        note(f"Against the float model, on {found.basis}."),
        table(["Output", "Examples", "Error", "Cosine", "Top class agrees"], outputs),
    ]
    if layers := found.worst_layers:
        worst = max(each.error for each in layers) or 1
        rows = (
            (x.name, x.operator, f"{x.error:.2%}", bar(x.error / worst, "good")) for x in layers
        )
        parts += [
            note("The layers that lose most, each by itself. --keep-float leaves one in float."),
            table(["Layer", "Operator", "Error", ""], rows),
        ]
    return parts


def _arithmetic(found: Arithmetic) -> list[Element]:
    if found.integer_share is None:
        return [note("No multiply-adds were counted.")]
    parts = [note(f"{percent(found.integer_share)} of the multiply-adds run in integers.")]
    if nodes := found.float_nodes:
        title = tag("summary", f"{counted(len(nodes), 'node')} in float, the largest first")
        parts.append(tag("details", title, tag("pre", "\n".join(nodes))))
    return parts
