"""torchvision's MobileNetV2 and MobileNetV3-Large."""

from collections.abc import Callable

from tenset.frontend.zoo.builder import Builder, Shape, Tensor

Activation = Callable[[Builder, Tensor], Tensor]
BRANCH_GAIN = 0.5  # of a block's last layer where its input is added to it


def _relu6(b: Builder, x: Tensor) -> Tensor:
    return b.apply("Clip", x, 0, 6)


def _hard_swish(b: Builder, x: Tensor) -> Tensor:
    return b.apply("HardSwish", x)


def _squeeze_excite(b: Builder, x: Tensor, squeezed: int) -> Tensor:
    summary = b.relu(b.conv(b.global_pool(x), squeezed, 1, bias="bias"))
    gate = b.conv(summary, x.channels, 1, gain=1, bias="bias")
    return b.apply("Mul", b.apply("HardSigmoid", gate, alpha=1 / 6), x)


def _inverted_residual(
    b: Builder, x: Tensor, kernel: int, expanded: int, channels: int, stride: int,
    activation: Activation, squeezed: int = 0,
) -> Tensor:  # fmt: skip
    y = x if expanded == x.channels else activation(b, b.conv(x, expanded, 1))
    y = activation(b, b.conv(y, expanded, kernel, stride, groups=expanded))
    gain = 1.0
    if squeezed:
        y, gain = _squeeze_excite(b, y, squeezed), 2.0  # the gate is about a half
    if stride == 1 and channels == x.channels:
        return b.apply("Add", x, b.conv(y, channels, 1, gain=gain * BRANCH_GAIN))
    return b.conv(y, channels, 1, gain=gain)


# expansion, channels, blocks, first stride
_V2_STAGES = (
    (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2),
    (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1),
)  # fmt: skip

# kernel, expanded channels, channels, stride, activation, squeezed channels
_V3_BLOCKS: tuple[tuple[int, int, int, int, Activation, int], ...] = (
    (3, 16, 16, 1, Builder.relu, 0),
    (3, 64, 24, 2, Builder.relu, 0),
    (3, 72, 24, 1, Builder.relu, 0),
    (5, 72, 40, 2, Builder.relu, 24),
    (5, 120, 40, 1, Builder.relu, 32),
    (5, 120, 40, 1, Builder.relu, 32),
    (3, 240, 80, 2, _hard_swish, 0),
    (3, 200, 80, 1, _hard_swish, 0),
    (3, 184, 80, 1, _hard_swish, 0),
    (3, 184, 80, 1, _hard_swish, 0),
    (3, 480, 112, 1, _hard_swish, 120),
    (3, 672, 112, 1, _hard_swish, 168),
    (5, 672, 160, 2, _hard_swish, 168),
    (5, 960, 160, 1, _hard_swish, 240),
    (5, 960, 160, 1, _hard_swish, 240),
)


def mobilenet_v2(b: Builder, shape: Shape) -> None:
    x = _relu6(b, b.conv(b.input("input0", shape), 32, 3, 2))
    for expansion, channels, blocks, first_stride in _V2_STAGES:
        for stride in [first_stride] + [1] * (blocks - 1):
            x = _inverted_residual(b, x, 3, x.channels * expansion, channels, stride, _relu6)
    b.classify(_relu6(b, b.conv(x, 1280, 1)))


def mobilenet_v3(b: Builder, shape: Shape) -> None:
    x = _hard_swish(b, b.conv(b.input("input0", shape), 16, 3, 2))
    for block in _V3_BLOCKS:
        x = _inverted_residual(b, x, *block)
    x = b.global_pool(_hard_swish(b, b.conv(x, 960, 1)))
    b.output("output", b.dense(_hard_swish(b, b.dense(x, 1280)), 1000))
