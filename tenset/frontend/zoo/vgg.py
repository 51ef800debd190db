"""torchvision's VGG-16."""

import numpy as np

from tenset.frontend.zoo.builder import RELU_GAIN, Builder, Shape, Tensor

POOLED = 7  # the height and width that the classifier takes


def _adaptive_pool(b: Builder, x: Tensor) -> Tensor:
    height, width = x.shape[2:]
    if height % POOLED == width % POOLED == 0:
        window = (height // POOLED, width // POOLED)
        return b.average_pool(x, window, window)
    # ONNX has no pooling with uneven windows, so each axis is multiplied by a matrix of shares.
    for _ in range(2):
        size = x.shape[-1]
        shares = np.zeros((size, POOLED), np.float32)
        for cell in range(POOLED):
            start, stop = cell * size // POOLED, -(-(cell + 1) * size // POOLED)
            shares[start:stop, cell] = 1 / (stop - start)
        x = b.transpose(b.matmul(x, b.constant(shares)), 0, 1, 3, 2)
    return x


def vgg_16(b: Builder, shape: Shape) -> None:
    x = b.input("input0", shape)
    for channels, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(depth):
            x = b.relu(b.conv(x, channels, 3, bias="bias"))
        x = b.max_pool(x, 2, 2)
    x = _adaptive_pool(b, x)
    for _ in range(2):
        x = b.relu(b.dense(x, 4096, gain=RELU_GAIN))
    b.output("output", b.dense(x, 1000))
