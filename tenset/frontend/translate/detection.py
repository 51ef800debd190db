"""The operators of object detectors: pools over regions, and NonMaxSuppression."""

import math

from tenset.frontend.facts import require
from tenset.frontend.tensor import Tensor
from tenset.frontend.translate.elementwise import add, convert, div, less, maximum, mul, select, sub
from tenset.frontend.translate.indices import note_limit, out_of_range
from tenset.frontend.translate.interpolation import (
    Points,
    border,
    channels_first,
    channels_last,
    interpolated,
)
from tenset.frontend.translate.natives import COUNT, call, counted, start_of
from tenset.frontend.translate.sampling import require_shape
from tenset.frontend.translate.site import Site, Translator
from tenset.program.dtype import FLOAT32, INT32, INT64
from tenset.program.expression import Expression, all_of, apply, cast
from tenset.program.index import Index
from tenset.program.natives.detection import KEPT_BLOCK
from tenset.program.natives.elements import type_number
from tenset.program.size import LARGEST, greatest, least


def _require_regions(site: Site, columns: int) -> None:
    x, regions = site[0], site[1]
    require(x.rank == 4 and x.dtype.is_float, f"its input is {x.dtype} {list(x.shape)}")
    require(regions.dtype == x.dtype, f"it mixes {x.dtype} and {regions.dtype}")
    require_shape(regions, (regions.shape[0] if regions.rank else 1, columns), "rois")


def _roi_align(site: Site) -> Tensor:
    builder, (x, regions, images) = site.builder, site.tensors
    _require_regions(site, 4)
    require_shape(images, regions.shape[:1], "batch_indices")
    bins = site.attribute("output_height", 1), site.attribute("output_width", 1)
    mode, ratio = site.attribute("mode", "avg"), site.attribute("sampling_ratio", 0)
    require(mode in ("avg", "max"), f"its mode is {mode}")
    require(min(bins) > 0 and ratio >= 0, f"it has {list(bins)} bins of {ratio} samples")
    usual = "half_pixel" if site.opset >= 16 else "output_half_pixel"
    is_centred = site.attribute("coordinate_transformation_mode", usual) == "half_pixel"
    batch, shape = x.shape[0], (regions.shape[0], *bins, x.shape[1])
    if 0 in shape:
        return channels_first(builder.empty(shape, x.dtype))
    error = out_of_range(builder, images, f"from 0 to {batch - 1}", "a batch index")
    outside = builder.map(
        "outside", lambda i: apply("or", less(i, 0), apply("le", batch, i)), images
    )
    builder.require_zero(outside, error)
    note_limit(builder, images, batch)
    if ratio and mode == "avg":
        return channels_first(_evenly_sampled(site, bins, ratio, is_centred))
    (result,) = call(
        builder,
        "roi_align",
        [channels_last(x), regions, convert(builder, images, INT64)],
        [(shape, x.dtype)],
        [type_number(x.dtype), *x.shape, *shape[:3], ratio, int(is_centred), int(mode == "max")],
        [site.attribute("spatial_scale", 1.0)],
        out_of_range(builder, regions, "small enough to sample", "a region"),
    )
    return channels_first(result)


def _evenly_sampled(site: Site, bins: tuple[int, int], ratio: int, is_centred: bool) -> Tensor:
    """The mean of as many samples in every bin, with the channels last."""
    builder, (x, regions, images) = site.builder, site.tensors
    count, scale = regions.shape[0], site.attribute("spatial_scale", 1.0)

    def coordinates(axis: int) -> Tensor:
        def element(region: Index, bin_: Index, sample: Index) -> Expression:
            first, last = (
                sub(mul(regions(region, Index(column - axis)), scale), 0.5 * is_centred)
                for column in (1, 3)
            )
            step = div(sub(last, first) if is_centred else maximum(sub(last, first), 1), bins[axis])
            inside = div(mul(add(cast(sample, x.dtype), 0.5), step), ratio)
            return add(add(first, mul(step, bin_)), inside)

        def near(at: Expression) -> Expression:  # a sample further out counts as 0
            is_near = all_of(apply("le", -1, at), apply("le", at, x.shape[2 + axis]))
            return select(is_near, at, math.nan)

        return builder.map("near", near, builder.compute("at", (count, bins[axis], ratio), element))

    rows, columns = coordinates(0), coordinates(1)
    points = Points(
        (count, *bins, ratio, ratio),
        lambda region, *_: cast(images(region), INT32),
        [lambda r, i, j, k, _: rows(r, i, k), lambda r, i, j, _, k: columns(r, j, k)],
    )
    total = builder.reduce("sum", interpolated(builder, x, points, "linear", border), (3, 4))
    mean = builder.map("mean", lambda value: div(value, ratio**2), total)
    return mean.reshape((count, *bins, x.shape[1]))


def _max_roi_pool(site: Site) -> Tensor:
    builder, x, regions, bins = site.builder, site[0], site[1], site.attribute("pooled_shape")
    _require_regions(site, 5)
    require(len(bins) == 2 and min(bins) > 0, f"its pooled_shape is {bins}")
    (result,) = call(
        builder,
        "max_roi_pool",
        [channels_last(x), convert(builder, regions, FLOAT32)],
        [((regions.shape[0], *bins, x.shape[1]), x.dtype)],
        [type_number(x.dtype), *x.shape, regions.shape[0], *bins],
        [site.attribute("spatial_scale", 1.0)],
        out_of_range(builder, regions, "finite, and in an image of the batch", "a region"),
    )
    return channels_first(result)


def _non_max_suppression(site: Site) -> Tensor:
    builder, boxes, scores = site.builder, site[0], site[1]
    require(scores.rank == 3, f"its scores are {list(scores.shape)}")
    require(boxes.dtype == scores.dtype == FLOAT32, "its boxes and scores must be float32")
    batch, classes, count = scores.shape
    require_shape(boxes, (batch, count, 4), "boxes")
    limit, overlap, floor = (
        x.reshape((x.size,)).part(0, 0, 1) if (x := site.optional(number)) and x.size else None
        for number in (2, 3, 4)
    )
    most = least(greatest(builder.read(limit, 0, LARGEST)[0], 0), count) if limit else 0
    room, zero = batch * classes * most, builder.constant([0], FLOAT32)
    if not room:
        return builder.empty((0, 3), INT64)
    selected, found, *_ = call(
        builder,
        "non_max_suppression",
        [boxes, scores, overlap or zero, floor or zero],
        [((room, 3), INT64), COUNT, ((2, count), INT64), ((5, most + KEPT_BLOCK), FLOAT32)],
        [batch, classes, count, most, site.attribute("center_point_box", 0), int(bool(floor))],
        error=out_of_range(builder, overlap or zero, "from 0 to 1", "an iou_threshold"),
    )
    return start_of(builder, selected, (counted(builder, found, room), 3))


TRANSLATORS: dict[str, Translator] = {
    "MaxRoiPool": _max_roi_pool,
    "NonMaxSuppression": _non_max_suppression,
    "RoiAlign": _roi_align,
}
