"""What `onnx.defs` does not know of ONNX Runtime's own operators, or does not say of any."""

from collections.abc import Iterator

from onnx import NodeProto

DOMAIN = "com.microsoft"

# For each output, the input whose type it has. All outputs of the others have the first input's.
_TYPE_SOURCES: dict[str, tuple[int | None, ...]] = {
    "DequantizeLinear": (1,),
    "EmbedLayerNormalization": (2, None, 2),
    "GatherBlockQuantized": (2,),
    "MatMulIntegerToFloat": (2,),
    "QAttention": (3, 3),
    "QuantizeLinear": (None,),
    "SimplifiedLayerNormalization": (1, None),
    "SkipLayerNormalization": (0, None, None, 0),
    "SkipSimplifiedLayerNormalization": (0, None, None, 0),
}
# The inputs that outputs 1 and on hand back with more positions.
_PASTS = {
    ("", "Attention"): (4, 5),
    (DOMAIN, "Attention"): (4,),
    (DOMAIN, "GroupQueryAttention"): (3, 4),
    (DOMAIN, "MultiHeadAttention"): (6, 7),
    (DOMAIN, "QAttention"): (8,),
}
CACHE_AXIS = -2  # the positions'


def is_microsoft(node: NodeProto) -> bool:
    return node.domain == DOMAIN or node.op_type == "SimplifiedLayerNormalization"


def type_sources(node: NodeProto) -> list[list[int]]:
    """`typed_like`, for one of these operators."""
    sources = _TYPE_SOURCES.get(node.op_type, (0,) * len(node.output))
    return [[] if at is None else [at] for at in sources[: len(node.output)]]


def caches_of(node: NodeProto) -> Iterator[tuple[str, str]]:
    """The names of each past and its present, if the node is an attention."""
    pasts = _PASTS.get(("" if node.domain == "ai.onnx" else node.domain, node.op_type), ())
    for at, present in zip(pasts, node.output[1:], strict=False):
        if at < len(node.input):
            yield node.input[at], present
