"""DynamicQuantizeLSTM. All rows of a batch share each range, so it matters which are in it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from onnx import NodeProto

from tenset.frontend.builder import Builder
from tenset.frontend.facts import require
from tenset.frontend.tensor import Tensor
from tenset.frontend.translate.containers import row_of
from tenset.frontend.translate.delegation import standard
from tenset.frontend.translate.elementwise import less, select
from tenset.frontend.translate.heads import require_shape
from tenset.frontend.translate.microsoft.integer_products import scaled_product
from tenset.frontend.translate.microsoft.qlinear import bytes_at
from tenset.frontend.translate.quantized.affine import dynamically_quantized
from tenset.frontend.translate.recurrent import Step, recurrent_layer, run_steps
from tenset.frontend.translate.site import Site, Translator
from tenset.program.expression import cast


def _run(
    site: Site,
    builder: Builder,
    step: Step,
    x: Tensor,
    state: list[Tensor],
    lengths: Tensor | None,
    is_backward: bool,
    longest_unrolled: int,
) -> tuple[Tensor, list[Tensor]]:
    """As `run_steps`. But uneven rows start together backwards too, and one that has ended is
    multiplied as zeros, which are a third part of the state."""
    if not lengths:
        return run_steps(builder, step, x, state, None, is_backward, longest_unrolled)

    def in_order(steps: Tensor) -> Tensor:
        return standard(site, "ReverseSequence", steps, site[4]) if is_backward else steps

    def masked_step(x: Tensor, state: list[Tensor], mask: Tensor | None) -> list[Tensor]:
        assert mask
        last, cell, recalled = state
        hidden, cell = step(x, [recalled, cell], mask)
        recalled = builder.map("recalled", lambda is_on, h: select(is_on, h, 0), mask, hidden)
        return [builder.map("last", select, mask, hidden, last), cell, recalled]

    hidden, state = run_steps(
        builder, masked_step, in_order(x), [*state, state[0]], lengths, False, longest_unrolled
    )
    return in_order(hidden), state[:2]


def _without_idle_steps(site: Site) -> Tensor:
    """Zeros past the longest row's end, so that those steps are no part of the input's range."""
    require_shape(x := site[0], "X", None, None, None)
    if not (lengths := site.optional(4)) or not lengths.size:
        return x
    longest = site.builder.reduce("max", lengths, range(lengths.rank), "max").reshape(())
    return site.builder.compute(
        "active",
        x.shape,
        lambda t, *at: select(less(cast(t, longest.dtype), longest()), x(t, *at), 0),
    )


def _lstm(site: Site) -> list[Tensor]:
    """It quantizes all of its input at once, and the state at each step. Its weights have their
    last two axes swapped, and a scale for each direction, or for each of its gates."""
    builder = site.builder
    for name, number in (("W", 1), ("R", 2)):
        require_shape(bytes_at(site, number), name, None, None, None)
        directions, _, gates = site[number].shape
        for x in (site[6 + 2 * number], site[7 + 2 * number]):
            why = f"a scale or zero point of {list(x.shape)} does not fit its input `{name}`"
            require(x.shape in ((directions,), (directions, gates)), why)

    def product(number: int, direction: int) -> Callable[[Tensor], Tensor]:
        numbers = (number, 6 + 2 * number, 7 + 2 * number)
        weight, scale, zero = (builder.copy(row_of(site[n], direction)) for n in numbers)
        return lambda x: scaled_product(
            site, dynamically_quantized(builder, x), (weight, scale, zero)
        )

    node = NodeProto(op_type="LSTM", output=site.node.output, attribute=site.node.attribute)
    weights = (site[number].transpose((0, 2, 1)) for number in (1, 2))
    inputs = [_without_idle_steps(site), *weights, *site.inputs[3:8]]
    return recurrent_layer(
        replace(site, node=node, inputs=inputs), product=product, run=partial(_run, site)
    )


TRANSLATORS: dict[str, Translator] = {"DynamicQuantizeLSTM": _lstm}
