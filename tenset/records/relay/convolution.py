"""Direct, grouped, depthwise and transposed convolutions, with channels first or last."""

from collections.abc import Iterator, Sequence

from tenset.program.expression import Expression, all_of, apply
from tenset.program.graph import Stage, compute, placeholder
from tenset.program.index import Index
from tenset.records.relay.window import Shape, Window, likeliest_windows, pad, slide

# By the number of spatial axes: the stage's name, and those of its pixel, filter and taps.
_NAMES = {
    1: ("Conv1dOutput", "yy", "ff", "ry"),
    2: ("Conv2dOutput", "yy xx", "ff", "ry rx"),
    3: ("Conv3dOutput", "dd hh ww", "cc", "rd rh rw"),
}


def convolutions(inputs: Sequence[Shape], output: Shape, _: Shape) -> Iterator[list[Stage]]:
    if len(inputs) < 2 or not len(inputs[0]) == len(inputs[1]) == len(output) in (3, 4, 5):
        return
    data, weight = inputs[:2]
    if data[0] != output[0]:
        return
    # In a weight's layout, K stands for all of the window's axes.
    for is_last, layouts in ((True, ("KIO", "KOI", "OKI")), (False, ("OIK",))):
        channels, source = _channel_and_pixel(data, is_last)
        filters, result = _channel_and_pixel(output, is_last)
        for layout in layouts:
            start = layout.index("K")
            sizes = weight[start : start + len(source)]
            others = weight[:start] + weight[start + len(source) :]
            depth, count = others if layout == "KIO" else others[::-1]
            windows = likeliest_windows(sizes, source, result)
            is_depthwise = len(source) == 2 and count == channels and depth * count == filters
            if windows and is_depthwise:
                yield _depthwise(data, weight, output, windows, is_last, layout)
            if count != filters or channels % depth or filters % (channels // depth):
                continue
            if layout == "KIO" and depth == channels:
                yield from _transposed(data, weight, output)
            if windows:
                yield _direct(data, weight, output, windows, is_last, layout, depth)


def _channel_and_pixel(shape: Sequence, is_last: bool) -> tuple:
    return (shape[-1], shape[1:-1]) if is_last else (shape[1], shape[2:])


def _in_order(channel: object, pixel: Sequence, is_last: bool) -> list:
    return [*pixel, channel] if is_last else [channel, *pixel]


def _tap(weight: Stage, layout: str, taps: Sequence[Index], i: Index, o: Index) -> Expression:
    parts = {"K": taps, "I": [i], "O": [o]}
    return weight(*(index for letter in layout for index in parts[letter]))


def _direct(
    data_shape: Shape,
    weight_shape: Shape,
    output: Shape,
    windows: Sequence[Window],
    is_last: bool,
    layout: str,
    depth: int,
) -> list[Stage]:
    groups = _channel_and_pixel(data_shape, is_last)[0] // depth
    filters = _channel_and_pixel(output, is_last)[0]
    name, pixel_names, filter_name, tap_names = _NAMES[len(windows)]
    data = placeholder("data", data_shape)
    weight = placeholder("weight", weight_shape, is_weight=is_last)
    padded = pad("PaddedInput" if groups == 1 else "pad_temp", data, 2 - is_last, windows)

    def element(*indices: Index) -> Expression:
        f, pixel = _channel_and_pixel(indices[: len(output)], is_last)
        c, taps = _channel_and_pixel(indices[len(output) - 1 :], is_last)
        channel = f // (filters // groups) * depth + c
        read = padded(indices[0], *_in_order(channel, slide(windows, pixel, taps), is_last))
        return read * _tap(weight, layout, taps, c, f)

    convolution = compute(
        name if groups == 1 else "compute",
        output,
        element,
        " ".join(["nn", *_in_order(filter_name, [pixel_names], is_last)]),
        _in_order(depth, [window.size for window in windows], is_last),
        " ".join(_in_order("rc", [tap_names], is_last)),
    )
    return [data, padded, weight, convolution]


def _depthwise(
    data_shape: Shape,
    weight_shape: Shape,
    output: Shape,
    windows: Sequence[Window],
    is_last: bool,
    layout: str,
) -> list[Stage]:
    multiplier = output[-1] // data_shape[-1] if is_last else output[1] // data_shape[1]
    data, weight = placeholder("data", data_shape), placeholder("weight", weight_shape)
    padded = pad("PaddedInput", data, 2 - is_last, windows)

    def element(*indices: Index) -> Expression:
        (f, pixel), taps = _channel_and_pixel(indices[:4], is_last), indices[4:]
        channel = f // multiplier
        read = padded(indices[0], *_in_order(channel, slide(windows, pixel, taps), is_last))
        return read * _tap(weight, layout, taps, f % multiplier, channel)

    axes, sizes = "b i j c" if is_last else "b c i j", [window.size for window in windows]
    return [data, padded, weight, compute("DepthwiseConv2d", output, element, axes, sizes, "di dj")]


def transposed_windows(sizes: Shape, source: Shape, result: Shape) -> list[Window]:
    """Each stride spreads the source out, and each padding is that of the spread source."""
    windows = []
    for size, old, new in zip(sizes, source, result, strict=True):
        stride = max(1, min(round(new / old), size))
        total = new + size - 1 - ((old - 1) * stride + 1)
        if not 0 <= total < 2 * size + stride:
            return []
        windows.append(Window(size, stride, total // 2, total - total // 2))
    return windows


def _transposed(data_shape: Shape, weight_shape: Shape, output: Shape) -> Iterator[list[Stage]]:
    if len(output) != 4 or output[1] < max(2 * data_shape[1] - 1, 2):
        return
    windows = transposed_windows(weight_shape[:2], data_shape[1:3], output[1:3])
    if not windows:
        return
    margins = [Window(k, s, -(-before // s), -(-after // s)) for k, s, before, after in windows]
    data, weight = placeholder("data", data_shape), placeholder("weight", weight_shape)
    padded = pad("PadInput", data, 1, margins)

    def element(n: Index, h: Index, w: Index, f: Index, *over: Index) -> Expression:
        *taps, c = over
        spread = [
            (at + tap + -window.before % window.stride, window.stride)
            for at, tap, window in zip((h, w), taps, windows, strict=True)
        ]
        on_grid = all_of(*(apply("eq", at % stride, 0) for at, stride in spread))
        read = padded(n, *(at // stride for at, stride in spread), c)
        flipped = (window.size - 1 - tap for window, tap in zip(windows, taps, strict=True))
        return apply("mul", apply("if", on_grid, read, 0), weight(*flipped, c, f))

    name = "conv2d_transpose_nhwc"
    yield [
        data,
        padded,
        weight,
        compute(name, output, element, "n h w co", weight_shape[:3], "rh rw rc"),
    ]
