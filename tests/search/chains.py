"""Chains of products as users write them in `tvm.te`."""

from itertools import pairwise

from tvm import te, topi

import tenset


def task_from(inputs, weights, output):
    return tenset.register([*inputs, *weights, output], weights=weights)


def matmul(a, b):
    """`b` is a matrix, or has the batch of `a`."""
    k = te.reduce_axis((0, a.shape[-1]), "k")
    return te.compute(
        (*a.shape[:-1], b.shape[-1]),
        lambda *i: te.sum(a(*i[:-1], k) * b(*i[: b.ndim - 2], k, i[-1]), k),
        "matmul",
    )


def perceptron(rows, *widths):
    x = y = te.placeholder((*rows, widths[0]), name="x")
    weights = [te.placeholder(shape, name="w") for shape in pairwise(widths)]
    for number, weight in enumerate(weights):
        y = matmul(topi.nn.relu(y) if number else y, weight)
    return task_from([x], weights, y)


def batched(batch, rows, depth, middle, width):
    a, b, c = (
        te.placeholder((batch, *shape), name="x")
        for shape in ((rows, depth), (depth, middle), (middle, width))
    )
    return task_from([a, b, c], [], matmul(matmul(a, b), c))


def gated(rows, width, middle):
    x = te.placeholder((rows, width), name="x")
    gate, up = (te.placeholder((width, middle), name="w") for _ in range(2))
    down = te.placeholder((middle, width), name="w")
    hidden = topi.sigmoid(matmul(x, gate)) * matmul(x, up)
    return task_from([x], [gate, up, down], matmul(hidden, down) + x)


def convolutions(height, width, channels, *layers):
    """Each layer is (window, filters); no filters means depthwise."""
    x = y = te.placeholder((1, height, width, channels), name="x")
    weights = []
    for window, filters in layers:
        weights.append(te.placeholder((window, window, y.shape[-1], filters or 1), name="w"))
        convolve = topi.nn.conv2d_nhwc if filters else topi.nn.depthwise_conv2d_nhwc
        y = topi.nn.relu(convolve(y, weights[-1], 1, window // 2, 1))
    return task_from([x], weights, y)


def attention(heads, queries, keys, depth):
    q, k, v = (te.placeholder((heads, rows, depth), name="x") for rows in (queries, keys, keys))
    scores = topi.nn.batch_matmul(q, k) * depth**-0.5
    return task_from([q, k, v], [], matmul(topi.nn.softmax(scores), v))
