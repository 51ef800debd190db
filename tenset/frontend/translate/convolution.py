"""Convolutions and pools, computed with the channels last."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from tenset.frontend.builder import Builder
from tenset.frontend.facts import require, require_at_least, require_equal
from tenset.frontend.tensor import Linear, Tensor
from tenset.frontend.translate.elementwise import absolute, add, div, mul
from tenset.frontend.translate.site import Site, Translator
from tenset.program.dtype import DType
from tenset.program.expression import TRUE, Expression, all_of, apply, cast, within
from tenset.program.graph import compute
from tenset.program.index import Index
from tenset.program.size import below, ceil_divide, greatest, is_at_most


class _Slide(NamedTuple):
    """How a kernel moves along one spatial axis."""

    name: str
    size: int
    kernel: int
    stride: int
    dilation: int
    before: int = 0
    after: int = 0
    outputs: int = 0

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def reach(self) -> int:
        """The length of padded input that is read."""
        return (self.outputs - 1) * self.stride + self.span

    def tap(self, output: Index, tap: Index) -> Index:
        return output * self.stride + tap * self.dilation


def _unplaced(site: Site, kernel: Sequence[int]) -> list[_Slide]:
    """The slides with their explicit padding, and no count of outputs yet."""
    rank = site[0].rank - 2
    if not 1 <= rank <= 3 or len(kernel) != rank:
        raise ValueError(f"a {len(kernel)}-D kernel on {list(site[0].shape)} is not supported")
    pads = site.attribute("pads", None) or [0] * 2 * rank
    steps = [site.attribute(name, None) or [1] * rank for name in ("strides", "dilations")]
    if min(*kernel, *steps[0], *steps[1]) < 1:
        raise ValueError("a kernel size, stride or dilation is below 1")
    return [
        _Slide(*fields)
        for fields in zip(
            "dhw"[-rank:], site[0].shape[2:], kernel, *steps, pads[:rank], pads[rank:], strict=True
        )
    ]


def _slides(site: Site, kernel: Sequence[int]) -> list[_Slide]:
    slides, mode = [], site.attribute("auto_pad", "NOTSET")
    for slide in _unplaced(site, kernel):
        if mode.startswith("SAME"):
            outputs = ceil_divide(slide.size, slide.stride)
            total = greatest(slide._replace(outputs=outputs).reach - slide.size, 0)
            before = (total + (mode == "SAME_LOWER")) // 2
            slide = slide._replace(before=before, after=total - before)
        else:
            room = slide.before + slide.size + slide.after - slide.span
            outputs = room // slide.stride + 1
            if site.attribute("ceil_mode", 0):  # but no window starts in the padding at the end
                fits = below(outputs * slide.stride, slide.before + slide.size)
                outputs += below(0, room % slide.stride) * fits
        why = f"shape {list(site[0].shape)} is too small for a kernel of {list(kernel)}"
        require_at_least(outputs, 1, why)
        slides.append(slide._replace(outputs=outputs))
    return slides


def _padded(builder: Builder, x: Tensor, slides: Sequence[_Slide], fill: float = 0) -> Tensor:
    x = x.transpose([0, *range(2, x.rank), 1]).with_unit_axes()
    if x.is_contiguous and all(not s.before and is_at_most(s.reach, s.size) for s in slides):
        return x

    def element(n: Index, *rest: Index) -> Expression:
        at = [index - slide.before for index, slide in zip(rest, slides, strict=False)]
        return apply("if", within(at, [slide.size for slide in slides]), x(n, *at, rest[-1]), fill)

    shape = (
        x.shape[0],
        *(greatest(s.before + s.size + s.after, s.reach) for s in slides),
        x.shape[-1],
    )
    return builder.add(
        compute("pad", shape, element, _names(slides, "n {} c")), "pad"
    ).with_unit_axes()


def _names(slides: Sequence[_Slide], whole: str, each: str = "{0}") -> str:
    return whole.format(" ".join(each.format(slide.name) for slide in slides))


def _channels_first(x: Tensor) -> Tensor:
    return x.transpose([0, x.rank - 1, *range(1, x.rank - 1)])


def _convolve(
    builder: Builder,
    name: str,
    shape: Sequence[int],
    axes: str,
    padded: Tensor,
    slides: Sequence[_Slide],
    weight: Tensor,
    bias: Tensor | None,
    locate: Callable[..., tuple[Sequence[Index], Sequence[Index]]],
    has_tap: Callable[..., Expression] = lambda *place: TRUE,
) -> Tensor:
    """`locate(spatial indices, taps)` gives those of `padded`, and those that end the weight's.

    A missing tap is skipped: with a weight of 0 it would take a NaN to outputs beyond its reach.
    """
    filters, depth = weight.shape[:2]
    per_group = filters // (padded.shape[-1] // depth)
    depthwise = depth == 1 and padded.shape[-1] > 1
    weight = builder.affine(weight).with_unit_axes()

    def element(n: Index, *rest: Index) -> Expression:
        *spatial, f = rest[: len(shape) - 1]
        *taps, c = (*rest[len(shape) - 1 :], *[Index()] * depthwise)
        pixel, place = locate(spatial, taps)
        term = mul(padded(n, *pixel, f // per_group * depth + c), weight(f, c, *place))
        return apply("if", has_tap(*place), term, 0)

    over = [slide.kernel for slide in slides] + [depth] * (not depthwise)
    reduce_axes = _names(slides, "{}" if depthwise else "{} c", "k{0}")
    result = builder.add(compute(name, shape, element, axes, over, reduce_axes), "window")
    return builder.map("bias", add, result, bias.broadcast((filters,))) if bias else result


def _conv(site: Site) -> Tensor:
    builder, x, groups = site.builder, site[0], site.attribute("group", 1)
    slides = _slides(site, site[1].shape[2:])
    why = f"shape {list(x.shape)} does not fit weights of {list(site[1].shape)}"
    require_equal(x.shape[1], site[1].shape[1] * groups, why)
    require(not site[1].shape[0] % groups, why)
    padded = _padded(builder, x, slides)
    shape = (x.shape[0], *(slide.outputs for slide in slides), site[1].shape[0])

    def build(weight: Tensor, bias: Tensor | None) -> Tensor:
        result = _convolve(
            builder,
            "conv",
            shape,
            _names(slides, "n {} f"),
            padded,
            slides,
            weight,
            bias,
            lambda at, taps: ([*map(_Slide.tap, slides, at, taps)], taps),
        )
        return replace(_channels_first(result), linear=Linear(build, weight, bias, 0, 1))

    return build(site[1], site.optional(2))


def _transposed_slides(site: Site) -> list[_Slide]:
    slides, mode = [], site.attribute("auto_pad", "NOTSET")
    unplaced = _unplaced(site, site[1].shape[2:])
    extras = site.attribute("output_padding", None) or [0] * len(unplaced)
    wanted = site.attribute("output_shape", None) or [None] * len(unplaced)
    for slide, extra, outputs in zip(unplaced, extras, wanted[-len(unplaced) :], strict=True):
        full = slide._replace(outputs=slide.size).reach + extra
        if outputs is None and mode.startswith("SAME"):
            outputs = min(slide.size * slide.stride, full)
        if outputs is None:
            outputs = full - slide.before - slide.after
        else:
            slide = slide._replace(before=(max(full - outputs, 0) + (mode != "SAME_UPPER")) // 2)
        require_at_least(outputs, 1, f"shape {list(site[0].shape)} is too small for its padding")
        slides.append(slide._replace(outputs=outputs))
    return slides


class _Phases(NamedTuple):
    """A transposed convolution along one axis, as `stride` ordinary ones that take turns.

    Output q * stride + p - crop reads inputs from q + (p + start) // stride backwards. That must
    be affine in p, which it is for a stride of 2, or where `crop` makes `start` a multiple.
    """

    original: _Slide
    crop: int
    start: int
    gather: _Slide  # over the input, for one phase

    @staticmethod
    def of(slide: _Slide) -> "_Phases":
        stride = slide.stride
        crop = slide.before % stride if stride > 2 else 0
        start = slide.before - crop
        step = slide.dilation if stride == 1 else 1
        taps = -(-slide.span // (stride * step))
        before, blocks = (
            (taps - 1) * step - start // stride,
            ceil_divide(slide.outputs + crop, stride),
        )
        return _Phases(
            slide,
            crop,
            start,
            _Slide(slide.name, slide.size, taps, 1, step, before, 0, blocks + start % stride),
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
    require(not x.shape[1] % groups, why)
    depth, per_group = x.shape[1] // groups, stored.shape[1]
    gathers, filters = [axis.gather for axis in phases], per_group * groups

    def distances(place: Sequence[Index]) -> list[tuple[Index, _Slide]]:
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

    padded = _padded(builder, x, gathers)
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
            _names(gathers, "n {} f", "{0} p{0}"),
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
        return replace(_channels_first(result), linear=Linear(build, weight, bias, 0, 1))

    taps = np.ravel([strides, [gather.kernel for gather in gathers]], "F").tolist()
    return build(builder.compute("weight", (filters, depth, *taps), rearranged), site.optional(2))


def _pool(builder: Builder, x: Tensor, slides: Sequence[_Slide], reducer: str) -> Tensor:
    padded = _padded(builder, x, slides, x.dtype.range[0] if reducer == "max" else 0)
    rank = len(slides)
    stage = compute(
        f"{reducer}_pool",
        (x.shape[0], *(slide.outputs for slide in slides), x.shape[1]),
        lambda n, *at: padded(n, *map(_Slide.tap, slides, at, at[rank + 1 :]), at[rank]),
        _names(slides, "n {} c"),
        [slide.kernel for slide in slides],
        _names(slides, "{}", "k{0}"),
        reducer,
    )
    return _channels_first(builder.add(stage, "window"))


def _average_pool(site: Site) -> Tensor:
    slides = _slides(site, site.attribute("kernel_shape"))
    counts = []
    for slide in slides:
        at = np.add.outer(
            np.arange(slide.outputs) * slide.stride - slide.before,
            np.arange(slide.kernel) * slide.dilation,
        )
        inside = (
            at < slide.size + slide.after
            if site.attribute("count_include_pad", 0)
            else (at >= 0) & (at < slide.size)
        )
        counts.append(inside.sum(1))
    sizes = np.maximum(math.prod(np.ix_(*counts)), 1)
    size = site.builder.constant(sizes if np.ptp(sizes) else sizes.flat[0], site[0].dtype)
    return site.builder.map("average", div, _pool(site.builder, site[0], slides, "sum"), size)


def _lp_pool(site: Site, kernel: Sequence[int]) -> Tensor:
    builder, p = site.builder, site.attribute("p", 2)
    powers = builder.map(
        "power", lambda x: x * x if p == 2 else apply("pow", absolute(x), p), site[0]
    )
    total = _pool(builder, powers, _slides(site, kernel), "sum")
    return builder.map("root", lambda x: apply("pow", x, 1 / p), total)


TRANSLATORS: dict[str, Translator] = {
    "AveragePool": _average_pool,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "GlobalLpPool": lambda site: _lp_pool(site, site[0].shape[2:]),
    "LpPool": lambda site: _lp_pool(site, site.attribute("kernel_shape")),
    "MaxPool": lambda site: _pool(
        site.builder, site[0], _slides(site, site.attribute("kernel_shape")), "max"
    ),
}
