import numpy as np
import onnx
import onnxruntime
import pytest

from tenset.frontend.importer import import_network
from tenset.frontend.interpret import interpret


def _parse(text, opset=18, **weights):
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> graph {text}'
    )
    random = np.random.default_rng(1)
    for name, given in weights.items():
        array = random.uniform(0.1, 1, given).astype("float32") if type(given) is tuple else given
        if type(given) is tuple and len(given) > 1:
            array -= 0.55
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def _compare(model, **given):
    network = import_network(model, "model.onnx", batch_size=given.pop("batch_size", None))
    random = np.random.default_rng(0)
    feeds = {
        name: (
            random.standard_normal(shape)
            if dtype == "float32"
            else random.integers(0, network.index_limits.get(name, 2), shape)
        ).astype(dtype)
        for name, shape, dtype in network.inputs
    } | given
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    for ours, theirs in zip(interpret(network, list(feeds.values())), expected, strict=True):
        scale = max(np.abs(theirs[np.isfinite(theirs)], dtype=float).max(initial=0), 0.1)
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4 * scale, strict=True)
    return network


@pytest.fixture(scope="session")
def parse_onnx():
    """A model from ONNX's text form. A weight is an array, or the shape of a random one."""
    return _parse


@pytest.fixture(scope="session")
def import_checked():
    """The imported network, once it has given ONNX Runtime's answers."""
    return _compare
