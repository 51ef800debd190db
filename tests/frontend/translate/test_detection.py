import numpy as np
import pytest

from tenset.frontend.interpret import Refused

SIZES = [(2, 3, 9, 7, 11), (1, 1, 1, 1, 3), (1, 2, 4, 4, 0)]  # the images' shape, and the regions
ALIGN = """({0}[n, c, h, w] x, {0}[k, 4] rois, int64[k] images) => (y) {{
    y = RoiAlign<{1}>(x, rois, images)
}}"""
POOL = """(float[n, c, h, w] x, float[k, 5] rois) => (y) {
    y = MaxRoiPool<pooled_shape = [2, 3], spatial_scale = 0.5>(x, rois)
}"""
SUPPRESS = """(float[n, k, 4] boxes, float[n, c, k] scores, int64[1] most, float[1] iou,
    float[1] low) => (y) {{
    y = NonMaxSuppression<center_point_box = {}>(boxes, scores, most, iou{})
}}"""


def regions(random, count):
    corners = random.uniform(-6, 14, (count, 2))
    return np.hstack([corners, corners + random.uniform(0, 16, (count, 2))])


@pytest.mark.parametrize(("dtype", "centres"), [("float", "half"), ("double", "output_half")])
@pytest.mark.parametrize(("mode", "ratio"), [("avg", 0), ("avg", 2), ("max", 0), ("max", 1)])
def test_roi_align_samples_regions_that_leave_the_image(
    agrees, random, dtype, centres, mode, ratio
):
    attributes = f"""mode = "{mode}", sampling_ratio = {ratio}, spatial_scale = 0.5,
        output_height = 2, output_width = 3, coordinate_transformation_mode = "{centres}_pixel" """
    agrees(
        ALIGN.format(dtype, attributes),
        [
            (random.normal(size=s), regions(random, k), random.integers(0, s[0], k))
            for *s, k in SIZES
        ],
    )


@pytest.mark.parametrize("ratio", [0, 2])
def test_roi_align_is_safe_on_any_region(run_onnx, ratio):
    run, x = run_onnx(ALIGN.format("float", f"sampling_ratio = {ratio}")), np.ones((1, 1, 3, 3))
    assert not run(x, [[np.nan] * 4, [1e9, 1e9, 1e9, 1e9]], [0, 0])[0].any()
    with pytest.raises(Refused, match="batch index in input 'images' is out of range"):
        run(x, [[0, 0, 1, 1]], [1])
    if not ratio:
        with pytest.raises(Refused, match="region in input 'rois' is out of range"):
            run(x, [[0, 0, np.inf, 1]], [0])


def test_max_roi_pool_rounds_its_regions(agrees, run_onnx, random):
    agrees(
        POOL,
        [
            (random.normal(size=s), np.c_[random.integers(0, s[0], k), regions(random, k).round()])
            for *s, k in SIZES
        ],
    )
    for region in ([1, 0, 0, 1, 1], [0, np.nan, 0, 1, 1]):
        with pytest.raises(Refused, match="input 'rois' is out of range"):
            run_onnx(POOL)(np.ones((1, 1, 3, 3)), [region])


@pytest.mark.parametrize(("is_centred", "floor"), [(0, ""), (0, ", low"), (1, ", low")])
def test_suppression_keeps_the_same_boxes_among_ties(agrees, random, is_centred, floor):
    agrees(
        SUPPRESS.format(is_centred, floor),
        [
            (
                random.integers(-1, 9, (n, k, 4)),
                random.integers(0, 5, (n, c, k)),
                [most],
                [iou],
                [1],
            )
            for n, c, k, most in [
                (2, 3, 97, 2**62),
                (1, 2, 40, 3),
                (1, 1, 1, 1),
                (1, 2, 0, 5),
                (1, 1, 5, -1),
            ]
            for iou in (0.5, 0)
        ],
    )


def test_suppression_is_safe_on_nans_and_refuses_a_bad_threshold(run_onnx):
    run = run_onnx(SUPPRESS.format(0, ""))
    boxes = [[[0, 0, 1, 1], [0, 0, 1, 1], [np.nan, 0, 1, 1], [0, 0, np.nan, 1]]]
    scores = [[[np.nan, -np.inf, 2, 1]]]
    assert run(boxes, scores, [9], [0.5], [0])[0][:, 2].tolist() == [2, 3, 1]
    with pytest.raises(Refused, match="input 'iou' is out of range"):
        run(boxes, scores, [9], [1.5], [0])
