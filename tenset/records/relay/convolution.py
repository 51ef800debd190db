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
# In a weight's layout, K stands for all of the window's axes. The others go with channels last.
_CHANNELS_FIRST = "OIK"


def convolutions(inputs: Sequence[Shape], output: Shape, _: Shape) -> Iterator[list[Stage]]:
    if len(inputs) < 2 or not len(inputs[0]) == len(inputs[1]) == len(output) in (3, 4, 5):
        return
    data, weight = placeholder("data", inputs[0]), placeholder("weight", inputs[1])
    if data.shape[0] != output[0]:
        return
    for layout in ("KIO", "KOI", "OKI", _CHANNELS_FIRST):
        is_last = layout != _CHANNELS_FIRST
        channels, source = _channel_and_pixel(data.shape, is_last)
        filters, result = _channel_and_pixel(output, is_last)
        start, end = layout.index("K"), layout.index("K") + len(source)
        sizes, others = weight.shape[start:end], weight.shape[:start] + weight.shape[end:]
        depth, count = others if layout == "KIO" else others[::-1]
        windows = likeliest_windows(sizes, source, result)
        is_depthwise = len(source) == 2 and count == channels and depth * count == filters
        if windows and is_depthwise:
            yield _depthwise(data, weight, output, windows, layout, depth)
        if count != filters or channels % depth or filters % (channels // depth):
            continue
        if layout == "KIO" and depth == channels:
            yield from _transposed(data, weight, output)
        if windows:
            yield _direct(data, weight, output, windows, layout, depth)


def _channel_and_pixel(shape: Sequence, is_last: bool) -> tuple:
    return (shape[-1], shape[1:-1]) if is_last else (shape[1], shape[2:])


def _in_order(channel: object, pixel: Sequence, is_last: bool) -> list:
    return [*pixel, channel] if is_last else [channel, *pixel]


def _tap(weight: Stage, layout: str, taps: Sequence[Index], i: Index, o: Index) -> Expression:
    parts = {"K": taps, "I": [i], "O": [o]}
    return weight(*(index for letter in layout for index in parts[letter]))


def _direct(
    data: Stage, weight: Stage, output: Shape, windows: Sequence[Window], layout: str, depth: int
) -> list[Stage]:
    is_last = layout != _CHANNELS_FIRST
    groups = _channel_and_pixel(data.shape, is_last)[0] // depth
    filters = _channel_and_pixel(output, is_last)[0]
    name, pixel_names, filter_name, tap_names = _NAMES[len(windows)]
    weight = placeholder("weight", weight.shape, is_weight=is_last)
    padded = pad("PaddedInput" if groups == 1 else "pad_temp", data, 2 - is_last, windows)

    def element(*indices: Index) -> Expression:
        f, pixel = _channel_and_pixel(indices[: len(output)], is_last)
        c, taps = _channel_and_pixel(indices[len(output) - 1 :], is_last)
        channel = f // (filters // groups) * depth + c
        read = padded(indices[0], *_in_order(channel, slide(windows, pixel, taps), is_last))
        return read * _tap(weight, layout, taps, c, f)

    name = name if groups == 1 else "compute"
    axes = " ".join(["nn", *_in_order(filter_name, [pixel_names], is_last)])
    over = _in_order(depth, [window.size for window in windows], is_last)
    reduce_axes = " ".join(_in_order("rc", [tap_names], is_last))
    return [data, padded, weight, compute(name, output, element, axes, over, reduce_axes)]


def _depthwise(
    data: Stage, weight: Stage, output: Shape, windows: Sequence[Window], layout: str, each: int
) -> list[Stage]:
    """Each channel has `each` filters."""
    is_last = layout != _CHANNELS_FIRST
    padded = pad("PaddedInput", data, 2 - is_last, windows)

    def element(*indices: Index) -> Expression:
        (f, pixel), taps = _channel_and_pixel(indices[:4], is_last), indices[4:]
        read = padded(indices[0], *_in_order(f // each, slide(windows, pixel, taps), is_last))
        return read * _tap(weight, layout, taps, f % each, f // each)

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


def _transposed(data: Stage, weight: Stage, output: Shape) -> Iterator[list[Stage]]:
    if len(output) != 4 or output[1] < max(2 * data.shape[1] - 1, 2):
        return
    windows = transposed_windows(weight.shape[:2], data.shape[1:3], output[1:3])
    if not windows:
        return
    margins = [Window(k, s, -(-before // s), -(-after // s)) for k, s, before, after in windows]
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

    name, over = "conv2d_transpose_nhwc", weight.shape[:3]
    yield [data, padded, weight, compute(name, output, element, "n h w co", over, "rh rw rc")]
