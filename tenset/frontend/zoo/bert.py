"""transformers' BertModel, called with token ids alone: no mask, and one token type."""

import math
from functools import partial

import numpy as np
from onnx import TensorProto

from tenset.frontend.zoo.builder import Builder, Shape, ShapeError, Tensor

VOCABULARY = 30522
POSITIONS = 512
TOKEN_TYPES = 2
HEAD_SIZE = 64
BRANCH_GAIN = 0.5  # with stronger branches, deep random layers make all tokens alike


def _linear(b: Builder, x: Tensor, size: int, gain: float = 1) -> Tensor:
    weight = b.weight((x.shape[-1], size), x.shape[-1], gain)
    return b.apply("Add", b.bias(size), b.matmul(x, weight))


def _normalized_sum(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    scale, bias = b.seeded("scale", x.shape[-1:], 0.1, mean=1), b.bias(x.shape[-1])
    return b.apply("LayerNormalization", b.apply("Add", x, y), scale, bias, axis=-1, epsilon=1e-12)


def _embedding(b: Builder, ids: Tensor, rows: int, size: int, deviation: float) -> Tensor:
    table = b.seeded("embedding", (rows, size), deviation)
    return b.apply("Gather", table, ids, shape=(*ids.shape, size))


def _attention(b: Builder, x: Tensor) -> Tensor:
    batch, length, size = x.shape
    by_head = (batch, length, size // HEAD_SIZE, HEAD_SIZE)
    query, key, value = (b.reshape(_linear(b, x, size), by_head) for _ in range(3))
    scores = b.matmul(b.transpose(query, 0, 2, 1, 3), b.transpose(key, 0, 2, 3, 1))
    shares = b.apply("Softmax", b.apply("Div", scores, math.sqrt(HEAD_SIZE)), axis=-1)
    context = b.matmul(shares, b.transpose(value, 0, 2, 1, 3))
    return _linear(b, b.reshape(b.transpose(context, 0, 2, 1, 3), x.shape), size, BRANCH_GAIN)


def _gelu(b: Builder, x: Tensor) -> Tensor:
    gate = b.apply("Add", b.apply("Erf", b.apply("Div", x, math.sqrt(2))), 1)
    return b.apply("Mul", b.apply("Mul", x, gate), 0.5)


def _bert(b: Builder, shape: Shape, layers: int, size: int) -> None:
    batch, length = shape
    if length > POSITIONS:
        raise ShapeError(f"a sequence has at most {POSITIONS} tokens")
    words = _embedding(b, b.input("input_ids", shape, TensorProto.INT64), VOCABULARY, size, 1)
    types = _embedding(b, b.constant(np.zeros((1, length), np.int64)), TOKEN_TYPES, size, 0.2)
    places = _embedding(b, b.constant(np.arange(length)[None]), POSITIONS, size, 0.5)
    x = _normalized_sum(b, b.apply("Add", words, types), places)
    for _ in range(layers):
        x = _normalized_sum(b, _attention(b, x), x)
        x = _normalized_sum(b, _linear(b, _gelu(b, _linear(b, x, 4 * size)), size, BRANCH_GAIN), x)
    x = b.output("last_hidden_state", x)
    first_token = b.apply("Gather", x, b.constant(np.int64(0)), shape=(batch, size), axis=1)
    b.output("pooler_output", b.apply("Tanh", b.dense(first_token, size)))


bert_tiny = partial(_bert, layers=6, size=512)
bert_medium = partial(_bert, layers=12, size=1024)
bert_base = partial(_bert, layers=12, size=768)
bert_large = partial(_bert, layers=24, size=1024)
