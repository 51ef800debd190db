"""torchvision's DenseNet-121. A batch norm that comes before its convolution cannot be folded."""

from tenset.frontend.zoo.builder import Builder, Shape

GROWTH = 32


def densenet_121(b: Builder, shape: Shape) -> None:
    x = b.max_pool(b.relu(b.conv(b.input("input0", shape), 64, 7, 2)), 3, 2, 1)
    for block, depth in enumerate((6, 12, 24, 16)):
        if block:
            x = b.average_pool(b.conv(x, x.channels // 2, 1, bias=None), 2, 2)
        features = [x]
        for _ in range(depth):
            narrow = b.relu(b.conv(b.relu(b.batch_norm(x)), 4 * GROWTH, 1))
            features.append(b.conv(narrow, GROWTH, 3, bias=None))
            x = b.concat(features)
        x = b.relu(b.batch_norm(x))
    b.classify(x)
