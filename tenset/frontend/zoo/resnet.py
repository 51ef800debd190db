"""torchvision's residual networks."""

from collections.abc import Callable, Sequence
from functools import partial

from tenset.frontend.zoo.builder import Builder, Shape, Tensor

Branch = Callable[[Builder, Tensor, int, int], Tensor]
BRANCH_GAIN = 0.5  # of a branch's last layer, or each sum would double the variance


def _basic(b: Builder, x: Tensor, planes: int, stride: int) -> Tensor:
    return b.conv(b.relu(b.conv(x, planes, 3, stride)), planes, 3, gain=BRANCH_GAIN)


def _bottleneck(
    b: Builder, x: Tensor, planes: int, stride: int, widening: int = 1, groups: int = 1
) -> Tensor:
    x = b.relu(b.conv(x, planes * widening, 1))
    x = b.relu(b.conv(x, planes * widening, 3, stride, groups=groups))
    return b.conv(x, planes * 4, 1, gain=BRANCH_GAIN)


def _stages(b: Builder, x: Tensor, branch: Branch, depths: Sequence[int]) -> Tensor:
    for stage, depth in enumerate(depths):
        for block in range(depth):
            stride = 2 if stage and not block else 1
            residual = branch(b, x, 64 << stage, stride)
            if residual.channels != x.channels:
                x = b.conv(x, residual.channels, 1, stride, gain=1)
            x = b.relu(b.apply("Add", residual, x))
    return x


def _resnet(b: Builder, shape: Shape, branch: Branch, depths: Sequence[int] = (3, 4, 6, 3)) -> None:
    x = b.max_pool(b.relu(b.conv(b.input("input0", shape), 64, 7, 2)), 3, 2, 1)
    b.classify(_stages(b, x, branch, depths))


resnet_18 = partial(_resnet, branch=_basic, depths=(2, 2, 2, 2))
resnet_50 = partial(_resnet, branch=_bottleneck)
wide_resnet_50 = partial(_resnet, branch=partial(_bottleneck, widening=2))
resnext_50 = partial(_resnet, branch=partial(_bottleneck, widening=2, groups=32))


def resnet3d_18(b: Builder, shape: Shape) -> None:
    x = b.relu(b.conv(b.input("input0", shape), 64, (3, 7, 7), (1, 2, 2)))
    b.classify(_stages(b, x, _basic, (2, 2, 2, 2)), classes=400)
