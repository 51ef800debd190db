"""x86's convolutions on blocks of channels: NCHWc, and NCHW that is packed and unpacked."""

from collections.abc import Iterator, Sequence

from tenset.program.expression import Expression, all_of, apply
from tenset.program.graph import Stage, compute, placeholder
from tenset.program.index import Index
from tenset.records.relay.convolution import transposed_windows
from tenset.records.relay.window import Shape, Window, is_padded, likeliest_windows, pad, slide


def blocked_convolutions(inputs: Sequence[Shape], output: Shape, _: Shape) -> Iterator[list[Stage]]:
    if [len(shape) for shape in (*inputs[:2], output)] != [5, 6, 5]:
        return
    data, weight = placeholder("data", inputs[0]), placeholder("weight", inputs[1])
    if (data.shape[0], weight.shape[0], weight.shape[5]) == (output[0], output[1], output[4]):
        for windows in _padded_and_not(weight.shape[2:4], data.shape[2:4], output[2:4]):
            yield from _convolve([data], [weight], output, windows)


def _padded_and_not(sizes: Shape, source: Shape, result: Shape) -> Iterator[list[Window]]:
    for padded in (True, False):
        windows = likeliest_windows(sizes, source, result, padded)
        if windows and padded == is_padded(windows):
            yield windows


def _convolve(
    before: list[Stage], weights: list[Stage], output: Shape, windows: Sequence[Window]
) -> Iterator[list[Stage]]:
    """The last of `before` is the blocked data, and the last of `weights` the blocked weight."""
    if is_padded(windows):
        before = [*before, pad("data_pad", before[-1], 2, windows)]
    data, weight = before[-1], weights[-1]
    block, sizes = data.shape[4], weight.shape[2:4]
    channels, depth = data.shape[1] * block, weight.shape[1] * weight.shape[4]

    def depthwise(n: Index, f: Index, h: Index, w: Index, lane: Index, *taps: Index) -> Expression:
        c = f * output[4] + lane
        read = data(n, c // block, *slide(windows, (h, w), taps), c % block)
        return read * weight(f, 0, *taps, 0, lane)

    def direct(n: Index, f: Index, h: Index, w: Index, lane: Index, *over: Index) -> Expression:
        c, *taps = over
        chunk = f // (output[1] * depth // channels) * weight.shape[1] + c // block
        read = data(n, chunk, *slide(windows, (h, w), taps), c % block)
        return read * weight(f, c // block, *taps, c % block, lane)

    if depth == 1 and channels == output[1] * output[4]:
        stage = compute("DepthwiseConv2d", output, depthwise, "b oco oh ow oci", sizes, "kh kw")
        yield [*before, *weights, stage]
    if weight.shape[4] == block and not channels % depth and not output[1] * depth % channels:
        axes = "n oc_chunk oh ow oc_block"
        stage = compute("conv2d_NCHWc", output, direct, axes, (depth, *sizes), "ic kh kw")
        yield [*before, *weights, stage]


def packed_convolutions(
    inputs: Sequence[Shape], output: Shape, extents: Shape
) -> Iterator[list[Stage]]:
    """The steps give the output's block. The input's is taken to be as near to it as divides."""
    if [len(shape) for shape in (*inputs[:2], output)] != [4, 4, 4] or inputs[0][0] != output[0]:
        return
    data, weight = placeholder("data", inputs[0]), placeholder("weight", inputs[1])
    channels, sizes = data.shape[1], weight.shape[2:]
    if len(extents) in (7, 8) and extents[1] * extents[4] == output[1]:
        if weight.shape[0] == output[1] and weight.shape[1] in (1, channels):
            for windows in _padded_and_not(sizes, data.shape[2:], output[2:]):
                yield from _packed([data], [weight], output, windows, extents[4])
        windows = transposed_windows(sizes, data.shape[2:], output[2:])
        if windows and weight.shape[:2] == (channels, output[1]):
            spread, flipped = _spread(data, windows), _flipped(weight)
            before = [data, spread, pad("data_pad", spread, 2, windows)]
            plain = [Window(size, 1, 0, 0) for size in sizes]
            yield from _packed(before, [weight, flipped], output, plain, extents[4])
    if len(extents) == 9 and extents[0] * extents[2] * extents[5] == output[1] == weight.shape[0]:
        windows = likeliest_windows(sizes, data.shape[2:], output[2:])
        if windows and extents[0] * weight.shape[1] == channels:
            yield _grouped(data, weight, output, windows, extents[5])


def _block_of(channels: int, limit: int) -> int:
    return next(size for size in range(min(limit, 1024), 0, -1) if not channels % size)


def _packed(
    before: list[Stage], weights: list[Stage], output: Shape, windows: Sequence[Window], lanes: int
) -> Iterator[list[Stage]]:
    data, weight = before[-1], weights[-1]
    batch, channels, *pixels = data.shape
    filters, depth, *sizes = weight.shape
    block = _block_of(channels, lanes)
    inner = min(block, depth)
    data_vec = compute(
        "data_vec",
        (batch, channels // block, *pixels, block),
        lambda n, c, h, w, lane: data(n, c * block + lane, h, w),
        "bs c h w vc",
    )
    kernel_vec = compute(
        "kernel_vec",
        (filters // lanes, depth // inner, *sizes, inner, lanes),
        lambda f, c, h, w, i, lane: weight(f * lanes + lane, c * inner + i, h, w),
        "occ icc k_h k_w icb ocb",
    )
    blocked = (batch, filters // lanes, *output[2:], lanes)
    for stages in _convolve([*before, data_vec], [*weights, kernel_vec], blocked, windows):
        yield [*stages, _unpacked(stages[-1], output)]


def _unpacked(blocked: Stage, output: Shape) -> Stage:
    lanes = blocked.shape[4]
    return compute(
        "output_unpack",
        output,
        lambda n, c, h, w: blocked(n, c // lanes, h, w, c % lanes),
        "n c h w",
    )


def _spread(data: Stage, windows: Sequence[Window]) -> Stage:
    down, across = (window.stride for window in windows)
    batch, channels, height, width = data.shape

    def element(n: Index, c: Index, h: Index, w: Index) -> Expression:
        on_grid = all_of(apply("eq", h % down, 0), apply("eq", w % across, 0))
        return apply("if", on_grid, data(n, c, h // down, w // across), 0)

    shape = (batch, channels, (height - 1) * down + 1, (width - 1) * across + 1)
    return compute("data_dilate", shape, element)


def _flipped(weight: Stage) -> Stage:
    channels, filters, height, width = weight.shape
    return compute(
        "kernel_transform",
        (filters, channels, height, width),
        lambda f, c, h, w: weight(c, f, height - 1 - h, width - 1 - w),
        "o i h w",
    )


def _grouped(
    data: Stage, weight: Stage, output: Shape, windows: Sequence[Window], lanes: int
) -> list[Stage]:
    before = [data, pad("data_pad", data, 2, windows)] if is_padded(windows) else [data]
    batch, channels, height, width = before[-1].shape
    depth, sizes = weight.shape[1], weight.shape[2:]
    groups, block = channels // depth, _block_of(depth, lanes)
    filters = output[1] // groups
    data_vec = compute(
        "data_vec",
        (groups, batch, depth // block, height, block, width),
        lambda g, n, c, h, i, w: before[-1](n, g * depth + c * block + i, h, w),
        "g n C h c w",
    )
    kernel_vec = compute(
        "kernel_vec",
        (groups, filters // lanes, depth // block, *sizes, block, lanes),
        lambda g, f, c, h, w, i, lane: weight(g * filters + f * lanes + lane, c * block + i, h, w),
        "g out_channel in_channel h w ci co",
    )

    def element(g: Index, n: Index, f: Index, *rest: Index) -> Expression:
        h, w, lane, c, *taps = rest
        row, column = slide(windows, (h, w), taps)
        read = data_vec(g, n, c // block, row, c % block, column)
        return read * kernel_vec(g, f, c // block, *taps, c % block, lane)

    shape = (groups, batch, filters // lanes, *output[2:], lanes)
    axes = "g n oc_chunk oh ow oc_block"
    blocked = compute("conv", shape, element, axes, (depth, *sizes), "ic kh kw")
    unpacked = compute(
        "output_unpack",
        output,
        lambda n, c, h, w: blocked(c // filters, n, c % filters // lanes, h, w, c % lanes),
        "n c h w",
    )
    return [*before, data_vec, weight, kernel_vec, blocked, unpacked]
