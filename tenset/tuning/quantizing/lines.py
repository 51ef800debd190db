"""What `tune` says of a quantized network."""

from collections.abc import Iterator

from tenset.records.quantization import RANDOM, Arithmetic, OutputCost, Quantization, percent

_SHOWN_OUTPUTS, _SHOWN_NODES = 3, 5
_LARGE_ERROR = 0.3  # a cosine of about 0.95


def cost_lines(found: Quantization) -> Iterator[str]:
    count = found.layers
    yield f"Quantized {count} layer{'s' * (count != 1)} to {found.type}, in {found.file}"
    if not found.measured_examples:
        yield "Its cost was not measured, for lack of inputs; give some with --example-input"
        return
    yield f"Against the float model, on {found.basis}:"
    first, *others = found.outputs
    others.sort(key=lambda each: -(each.error or 0))
    for output in (first, *others[: _SHOWN_OUTPUTS - 1]):
        yield f"  {output.name!r}: {_figures(output, found.measured_examples)}"
    if hidden := others[_SHOWN_OUTPUTS - 1 :]:
        yield f"  and {len(hidden)} more, whose errors are no larger than the last"
    if found.worst_layers:
        yield "The layers that lose most, each by itself (--keep-float NAME leaves one in float):"
    for layer in found.worst_layers[:_SHOWN_NODES]:
        yield f"  {layer.name!r} ({layer.operator}): error {layer.error:.2%}"


def warning_lines(found: Quantization) -> Iterator[str]:
    """They come again at the end, as the search may have pushed them off the screen."""
    if found.warning:
        yield found.warning
    if (error := max(each.error or 0 for each in found.outputs)) > _LARGE_ERROR:
        advice = "give more examples" if found.calibrated_on else "try it on your task"
        if found.measured_on == RANDOM:
            advice = "random inputs can overstate it, so give --example-input"
        yield f"The error of {found.file}, {error:.0%}, is LARGE; {advice}, or use --keep-float"


def _figures(output: OutputCost, examples: int) -> str:
    parts = []
    if output.error is not None:
        parts += [f"error {output.error:.2%}", f"cosine {output.cosine:.5f}"]
    if output.top_class_agreement is not None:
        parts.append(f"the top class agrees in {percent(output.top_class_agreement)}")
    if output.examples < examples:
        parts.append(f"its shape differs in {examples - output.examples} of {examples}")
    return ", ".join(parts) or "has no number to compare"


def arithmetic_line(found: Arithmetic) -> str:
    if found.integer_share is None:
        return "No multiply-adds were counted, in integers or in floats"
    shown, hidden = found.float_nodes[:_SHOWN_NODES], found.float_nodes[_SHOWN_NODES:]
    return (
        f"{percent(found.integer_share)} of the multiply-adds run in integers"
        + f"; in float: {', '.join(shown)}" * bool(shown)
        + f", and {len(hidden)} more" * bool(hidden)
    )
