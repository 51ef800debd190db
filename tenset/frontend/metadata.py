"""What an ONNX file says about itself, for `InferenceSession` to repeat."""

from typing import Any

import onnx


def metadata_of(model: onnx.ModelProto) -> dict[str, Any]:
    """Under the names of ONNX Runtime's `ModelMetadata`, and without what is empty."""
    graph = model.graph
    texts = {
        "producer_name": model.producer_name,
        "graph_name": graph.name,
        "domain": model.domain,
        "description": model.doc_string,
        "graph_description": graph.doc_string,
    }
    shapes = {x.name: x.type.tensor_type.shape.dim for x in (*graph.output, *graph.input)}
    found = {
        **{key: _text(text) for key, text in texts.items()},
        "custom_metadata_map": {_text(x.key): _text(x.value) for x in model.metadata_props},
        "labels": {
            _text(name): [_text(size.dim_param) for size in shape]
            for name, shape in shapes.items()
            if not all(size.dim_value > 0 for size in shape)
        },
    }
    version = {"version": model.model_version} if model.HasField("model_version") else {}
    return {key: value for key, value in found.items() if value} | version


def _text(value: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value
