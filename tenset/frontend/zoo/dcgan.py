"""DCGAN's generator, as TenSet configures it: no bias in its layers, no scale in its norms."""

from tenset.frontend.zoo.builder import RELU_GAIN, Builder, Shape, ShapeError, Tensor

CODE_SIZE = 100
MAX_SIDE = 1024  # the first layer grows with the image, and an ONNX file holds at most 2 GB


def _enlarge(b: Builder, x: Tensor, channels: int, gain: float) -> Tensor:
    batch, _, height, width = x.shape
    # With a stride of 2, a quarter of the 16 taps reach each output.
    weight = b.weight((x.channels, channels, 4, 4), x.channels * 4, gain)
    return b.apply(
        "ConvTranspose", x, weight, shape=(batch, channels, 2 * height, 2 * width),
        kernel_shape=(4, 4), strides=(2, 2), pads=(1, 1, 1, 1),
    )  # fmt: skip


def dcgan(b: Builder, shape: Shape) -> None:
    """`shape` is the output's."""
    batch, colours, height, width = shape
    if height % 16 or width % 16 or max(height, width) > MAX_SIDE:
        raise ShapeError(f"the image's sides must be multiples of 16, up to {MAX_SIDE}")
    rows, columns = height // 16, width // 16
    code = b.input("data", (batch, CODE_SIZE))
    x = b.relu(b.dense(code, 1024 * rows * columns, gain=RELU_GAIN, bias=False))
    x = b.reshape(x, (batch, 1024, rows, columns))
    for channels in (512, 256, 128):
        x = b.relu(b.batch_norm(_enlarge(b, x, channels, RELU_GAIN), scaled=False))
    b.output("output", b.apply("Tanh", _enlarge(b, x, colours, gain=1)))
