import numpy as np
import pytest


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("aligns", [0, 1])
def test_grid_sample_reads_inside_and_outside_an_image(agrees, random, mode, padding, aligns):
    shapes = [((2, 3, 4, 5), (3, 7)), ((1, 1, 2, 2), (1, 1)), ((1, 2, 3, 2), (0, 2))]
    agrees(
        f"""(float[n, c, h, w] x, float[n, a, b, 2] grid) => (y) {{ y = GridSample<
            mode = "{mode}", padding_mode = "{padding}", align_corners = {aligns}>(x, grid)
        }}""",
        [(random.normal(size=x), random.normal(0, 1.5, (x[0], *out, 2))) for x, out in shapes]
        + [(random.normal(size=(1, 1, 2, 3)), [[[[np.nan, 0], [0, -np.inf], [1e30, 1]]]])],
        opset=20,
    )


def test_grid_sample_reads_volumes(agrees, random):
    agrees(
        "(double[1, 2, d, 3, 4] x, double[1, 2, 1, k, 3] grid) => (y) { y = GridSample(x, grid) }",
        [
            (random.normal(size=(1, 2, d, 3, 4)), random.normal(size=(1, 2, 1, 9, 3)))
            for d in (2, 1)
        ],
        opset=20,
    )


def test_a_point_outside_takes_no_nan_from_the_edge(run_onnx):
    run = run_onnx(
        "(float[1, 1, h, 2] x, float[1, 1, 4, 2] grid) => (y) { y = GridSample(x, grid) }"
    )
    grid = [[[[5, 0], [1e12, 0], [0, -1e12], [0, -3]]]]
    for height in (2, 0):
        assert run(np.full((1, 1, height, 2), np.nan), grid)[0].tolist() == [[[[0, 0, 0, 0]]]]


@pytest.mark.parametrize(("groups", "offset_groups"), [(1, 1), (2, 3)])
def test_deform_conv_follows_its_offsets_and_mask(agrees, random, groups, offset_groups):
    taps = 6 * offset_groups
    agrees(
        f"""(float[n, 6, h, w] x, float[n, {2 * taps}, a, b] moves, float[n, {taps}, a, b] mask)
        => (y) {{ y = DeformConv<group = {groups}, offset_group = {offset_groups}, strides = [2, 1],
            dilations = [1, 2], pads = [1, 0, 0, 1]>(x, weight, moves, bias, mask)
        }}""",
        [
            [random.normal(size=(n, *s)) for s in [(6, h, w), (2 * taps, a, b), (taps, a, b)]]
            for n, h, w, a, b in [(2, 7, 5, 3, 4), (1, 2, 2, 1, 1)]
        ],
        opset=19,
        weight=(4, 6 // groups, 3, 2),
        bias=(4,),
    )


@pytest.mark.parametrize("dilation", [1, 2])
def test_col2im_takes_its_shapes_from_the_data(agrees, random, dilation):
    def case(image, block):
        rows = (image[0] + 1 - (block[0] - 1) * dilation - 1) // 2 + 1
        return (
            random.normal(size=(2, 3 * np.prod(block), rows * (image[1] + 3 - block[1]))),
            image,
            block,
        )

    agrees(
        f"""(float[n, c, k] x, int64[2] image, int64[2] block) => (y) {{
            y = Col2Im<strides = [2, 1], dilations = [{dilation}, 1], pads = [1, 0, 0, 2]>(
                x, image, block)
        }}""",
        [case([7, 5], [3, 2]), case([1, 1], [1, 1]), case([4, 3], [2, 4])],
    )
