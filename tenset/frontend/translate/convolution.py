"""Convolutions, computed with the channels last."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from tenset.frontend.builder import Builder
from tenset.frontend.facts import require_at_least, require_equal
from tenset.frontend.tensor import Linear, Tensor
from tenset.frontend.translate.elementwise import add, mul
from tenset.frontend.translate.site import Site, Translator
from tenset.frontend.translate.slides import (
    Slide,
    axis_names,
    channels_first,
    padded_for,
    slides_of,
    too_small,
    unplaced_slides,
)
from tenset.program.dtype import UINT32, DType
from tenset.program.expression import TRUE, Expression, Operand, all_of, apply, cast
from tenset.program.graph import compute
from tenset.program.index import Index
from tenset.program.size import ceil_divide, greatest, is_open, least

Multiply = Callable[[Expression, Expression, Index], Expression]  # data and weight, and the filter


def _convolve(
    builder: Builder,
    name: str,
    shape: Sequence[int],
    axes: str,
    padded: Tensor,
    slides: Sequence[Slide],
    weight: Tensor,
    bias: Tensor | None,
    locate: Callable[..., tuple[Sequence[Index], Sequence[Index]]],
    has_tap: Callable[..., Expression] = lambda *place: TRUE,
    multiply: Multiply = lambda data, weight, f: mul(data, weight),
) -> Tensor:
    """`locate(spatial indices, taps)` gives those of `padded`, and those that end the weight's.

    A missing tap is skipped: with a weight of 0 it would take a NaN to outputs beyond its reach.
    """
    filters, depth = weight.shape[:2]
    per_group = filters // (padded.shape[-1] // depth)
    depthwise = depth == 1 and padded.shape[-1] != 1
    weight = builder.affine(weight).with_unit_axes()

    def element(n: Index, *rest: Index) -> Expression:
        *spatial, f = rest[: len(shape) - 1]
        *taps, c = (*rest[len(shape) - 1 :], *[Index()] * depthwise)
        pixel, place = locate(spatial, taps)
        term = multiply(padded(n, *pixel, f // per_group * depth + c), weight(f, c, *place), f)
        return apply("if", has_tap(*place), term, 0)

    over = [slide.kernel for slide in slides] + [depth] * (not depthwise)
    reduce_axes = axis_names(slides, "{}" if depthwise else "{} c", "k{0}")
    result = builder.add(compute(name, shape, element, axes, over, reduce_axes), "window")
    return builder.map("bias", add, result, bias.broadcast((filters,))) if bias else result


def _kernel(site: Site) -> Sequence[int]:
    kernel, stated = site[1].shape[2:], site.attribute("kernel_shape", ())
    for size, wanted in zip(kernel, stated, strict=False):
        if is_open(size):
            require_equal(size, wanted, f"its weights do not have a kernel of {stated}")
    return kernel


def _of_nothing(site: Site, filters: int, slides: Sequence[Slide]) -> Tensor:
    """Where the input or the weights are empty, only the bias is left."""
    bias = site.optional(2) or site.builder.constant([0], site[0].dtype)
    shape = (site[0].shape[0], filters, *(slide.outputs for slide in slides))
    return bias.along(1, len(shape)).broadcast(shape)


def conv_slides(site: Site) -> list[Slide]:
    x, groups = site[0], site.attribute("group", 1)
    slides = slides_of(site, kernel := _kernel(site), lambda slide: slide.room // slide.stride + 1)
    for slide in slides:
        require_at_least(slide.outputs, 1, too_small(site, kernel))
    why = f"shape {list(x.shape)} does not fit weights of {list(site[1].shape)}"
    require_equal(x.shape[1], site[1].shape[1] * groups, why)
    require_equal(site[1].shape[0] % groups, 0, why)
    return slides


def _slid(
    builder: Builder,
    padded: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    slides: Sequence[Slide],
    **options: Multiply,
) -> Tensor:
    result = _convolve(
        builder,
        "conv",
        (padded.shape[0], *(slide.outputs for slide in slides), weight.shape[0]),
        axis_names(slides, "n {} f"),
        padded,
        slides,
        weight,
        bias,
        lambda at, taps: ([*map(Slide.tap, slides, at, taps)], taps),
        **options,
    )
    return channels_first(result)


def convolved(
    builder: Builder,
    x: Tensor,
    weight: Tensor,
    slides: Sequence[Slide],
    fill: Operand,
    multiply: Multiply,
) -> Tensor:
    """With other terms than the products of floats."""
    padded = padded_for(builder, x, slides, fill, is_apart=x.dtype == UINT32 and x.shape[1] == 1)
    return _slid(builder, padded, weight, None, slides, multiply=multiply)


def _conv(site: Site) -> Tensor:
    builder, x, slides = site.builder, site[0], conv_slides(site)
    if not (x.size and site[1].size):
        return _of_nothing(site, site[1].shape[0], slides)
    padded = padded_for(builder, x, slides)

    def build(weight: Tensor, bias: Tensor | None) -> Tensor:
        result = _slid(builder, padded, weight, bias, slides)
        return replace(result, linear=Linear(build, weight, bias, 0, 1))

    return build(site[1], site.optional(2))


def _transposed_slides(site: Site) -> list[Slide]:
    slides, mode = [], site.attribute("auto_pad", "NOTSET")
    unplaced = unplaced_slides(site, _kernel(site))
    extras = site.attribute("output_padding", None) or [0] * len(unplaced)
    wanted = site.attribute("output_shape", None) or [None] * len(unplaced)
    for slide, extra, outputs in zip(unplaced, extras, wanted[-len(unplaced) :], strict=True):
        full = slide._replace(outputs=slide.size).reach + extra
        if outputs is None and mode.startswith("SAME"):
            outputs = least(slide.size * slide.stride, full)
        if outputs is None:
            outputs = full - slide.before - slide.after
        else:
            excess = greatest(full - outputs, 0)
            slide = slide._replace(before=(excess + int(mode != "SAME_UPPER")) // 2)
        require_at_least(outputs, 1, f"shape {list(site[0].shape)} is too small for its padding")
        slides.append(slide._replace(outputs=outputs))
    return slides


class _Phases(NamedTuple):
    """A transposed convolution along one axis, as `stride` ordinary ones that take turns.

    Output q * stride + p - crop reads inputs from q + (p + start) // stride backwards. That must
    be affine in p, which it is for a stride of 2, or where `crop` makes `start` a multiple.
    """

    original: Slide
    crop: int
    start: int
    gather: Slide  # over the input, for one phase

    @staticmethod
    def of(slide: Slide) -> "_Phases":
        stride = slide.stride
        crop = slide.before % stride if stride > 2 else 0
        start = slide.before - crop
        step = slide.dilation if stride == 1 else 1
        taps = ceil_divide(slide.span, stride * step)
        before, blocks = (
            (taps - 1) * step - start // stride,
            ceil_divide(slide.outputs + crop, stride),
        )
        return _Phases(
            slide,
            crop,
            start,
            Slide(slide.name, slide.size, taps, 1, step, before, 0, blocks + start % stride),
        )

    def pixel(self, block: Index, phase: Index, tap: Index) -> Index:
        return self.gather.tap(block + phase * (self.start % self.original.stride), tap)

    def distance(self, phase: Index, tap: Index) -> Index:
        """The position in the dilated kernel."""
        stride, back = self.original.stride, self.gather.kernel - 1 - tap
        return (phase + self.start) % stride + back * (self.gather.dilation * stride)


def _conv_transpose(site: Site) -> Tensor:
    builder, x, stored, groups = site.builder, site[0], site[1], site.attribute("group", 1)
    phases = [_Phases.of(slide) for slide in _transposed_slides(site)]
    why = f"shape {list(x.shape)} does not fit weights of {list(stored.shape)}"
    require_equal(x.shape[1], stored.shape[0], why)
    require_equal(x.shape[1] % groups, 0, why)
    depth, per_group = x.shape[1] // groups, stored.shape[1]
    gathers, filters = [axis.gather for axis in phases], per_group * groups
    if not (x.size and stored.size):
        return _of_nothing(site, filters, [axis.original for axis in phases])

    def distances(place: Sequence[Index]) -> list[tuple[Index, Slide]]:
        parts = zip(phases, place[::2], place[1::2], strict=True)
        return [(axis.distance(phase, tap), axis.original) for axis, phase, tap in parts]

    def has_tap(*place: Index) -> Expression:
        return all_of(
            *(
                all_of(apply("lt", distance % slide.dilation, 1), apply("lt", distance, slide.span))
                for distance, slide in distances(place)
            )
        )

    def rearranged(f: Index, c: Index, *place: Index) -> Expression:
        taps = (distance // slide.dilation for distance, slide in distances(place))
        tap = stored(f // per_group * depth + c, f % per_group, *taps)
        return cast(apply("if", has_tap(*place), tap, 0), DType(stored.stored))

    def locate(at: Sequence[Index], taps: Sequence[Index]) -> tuple[list[Index], list[Index]]:
        return (
            [*map(_Phases.pixel, phases, at[::2], at[1::2], taps)],
            [index for pair in zip(at[1::2], taps, strict=True) for index in pair],
        )

    padded = padded_for(builder, x, gathers)
    strides = [axis.original.stride for axis in phases]
    blocks = [
        ceil_divide(axis.original.outputs + axis.crop, axis.original.stride) for axis in phases
    ]
    shape = (x.shape[0], *chain(*zip(blocks, strides, strict=True)), filters)

    def build(weight: Tensor, bias: Tensor | None) -> Tensor:
        result = _convolve(
            builder,
            "conv_transpose",
            shape,
            axis_names(gathers, "n {} f", "{0} p{0}"),
            padded,
            gathers,
            weight,
            bias,
            locate,
            has_tap,
        )
        result = result.reshape((x.shape[0], *map(operator.mul, blocks, strides), filters))
        for number, axis in enumerate(phases, 1):
            result = result.part(number, axis.crop, axis.original.outputs)
        return replace(channels_first(result), linear=Linear(build, weight, bias, 0, 1))

    taps = chain(*zip(strides, (gather.kernel for gather in gathers), strict=True))
    return build(builder.compute("weight", (filters, depth, *taps), rearranged), site.optional(2))


TRANSLATORS: dict[str, Translator] = {"Conv": _conv, "ConvTranspose": _conv_transpose}
