"""torchvision's Inception v3, without the auxiliary classifier."""

from tenset.frontend.zoo.builder import Builder, Shape, Tensor

ROW_7, COLUMN_7 = (1, 7), (7, 1)


def _chain(b: Builder, x: Tensor, *layers: tuple[int, int | Shape]) -> Tensor:
    """Convolutions that keep the size, each given as (channels, kernel)."""
    for channels, kernel in layers:
        x = b.relu(b.conv(x, channels, kernel))
    return x


def _unpadded(b: Builder, x: Tensor, channels: int, stride: int) -> Tensor:
    return b.relu(b.conv(x, channels, 3, stride, pad=0))


def _pooled(b: Builder, x: Tensor, channels: int) -> Tensor:
    return _chain(b, b.average_pool(x, 3, 1, 1), (channels, 1))


def _block_a(b: Builder, x: Tensor, pooled_channels: int) -> Tensor:
    point = _chain(b, x, (64, 1))
    wide = _chain(b, x, (48, 1), (64, 5))
    deep = _chain(b, x, (64, 1), (96, 3), (96, 3))
    return b.concat([point, wide, deep, _pooled(b, x, pooled_channels)])


def _block_b(b: Builder, x: Tensor) -> Tensor:
    shallow = _unpadded(b, x, 384, 2)
    deep = _unpadded(b, _chain(b, x, (64, 1), (96, 3)), 96, 2)
    return b.concat([shallow, deep, b.max_pool(x, 3, 2)])


def _block_c(b: Builder, x: Tensor, inner: int) -> Tensor:
    point = _chain(b, x, (192, 1))
    once = _chain(b, x, (inner, 1), (inner, ROW_7), (192, COLUMN_7))
    twice = _chain(
        b, x, (inner, 1), (inner, COLUMN_7), (inner, ROW_7), (inner, COLUMN_7), (192, ROW_7)
    )
    return b.concat([point, once, twice, _pooled(b, x, 192)])


def _block_d(b: Builder, x: Tensor) -> Tensor:
    shallow = _unpadded(b, _chain(b, x, (192, 1)), 320, 2)
    deep = _unpadded(b, _chain(b, x, (192, 1), (192, ROW_7), (192, COLUMN_7)), 192, 2)
    return b.concat([shallow, deep, b.max_pool(x, 3, 2)])


def _fork(b: Builder, x: Tensor) -> Tensor:
    return b.concat([_chain(b, x, (384, (1, 3))), _chain(b, x, (384, (3, 1)))])


def _block_e(b: Builder, x: Tensor) -> Tensor:
    point = _chain(b, x, (320, 1))
    shallow = _fork(b, _chain(b, x, (384, 1)))
    deep = _fork(b, _chain(b, x, (448, 1), (384, 3)))
    return b.concat([point, shallow, deep, _pooled(b, x, 192)])


def inception_v3(b: Builder, shape: Shape) -> None:
    x = _unpadded(b, _unpadded(b, b.input("input0", shape), 32, 2), 32, 1)
    x = b.max_pool(_chain(b, x, (64, 3)), 3, 2)
    x = b.max_pool(_unpadded(b, _chain(b, x, (80, 1)), 192, 1), 3, 2)
    for pooled_channels in (32, 64, 64):
        x = _block_a(b, x, pooled_channels)
    x = _block_b(b, x)
    for inner in (128, 160, 160, 192):
        x = _block_c(b, x, inner)
    b.classify(_block_e(b, _block_e(b, _block_d(b, x))))
