"""One node of ONNX's text syntax, imported and interpreted beside a reference."""

import re

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

from tenset.frontend.importer import import_network
from tenset.frontend.interpret import interpret
from tenset.frontend.node_by_node import NodeByNode
from tenset.measure.reference import relative_error


def model_of(inputs, body, opset=23, **constants):
    """Its outputs are those of the last line. `ms.` is Microsoft's domain, and a constant that is
    given as a tuple has that shape and random values."""
    body = body.replace("ms.", "com.microsoft.")
    names = re.findall(r"\w+", body.strip().splitlines()[-1].split("=")[0])
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]> '
        f"g ({inputs}) => () {{ {body} }}"
    )
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    generator = np.random.default_rng(0)
    for name, value in constants.items():
        if isinstance(value, tuple):
            value = generator.standard_normal(value, np.float32) / 2
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def feed_of(model, given):
    """`given` has the open sizes by name, and the inputs that are not to be random."""
    generator, feed = np.random.default_rng(1), {}
    for value in model.graph.input:
        dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        if value.name in given:
            feed[value.name] = np.asarray(given[value.name], dtype)
            continue
        dimensions = value.type.tensor_type.shape.dim
        shape = [given[size.dim_param] if size.dim_param else size.dim_value for size in dimensions]
        numbers = generator.standard_normal(shape) if dtype.kind == "f" else generator.random(shape)
        feed[value.name] = np.asarray(numbers if dtype.kind == "f" else numbers < 0.7, dtype)
    return feed


def assert_agrees(model, *runs, limit=2e-5):
    """One import with open sizes serves all the runs, and the last is also imported fixed."""
    network, reference = import_network(model, "test"), NodeByNode(model)
    for given in runs:
        feed = feed_of(model, given)
        expected = reference(feed)
        _assert_close(interpret(network, [*feed.values()]), expected, limit, given)
    fixed = import_network(model, "test", {name: x.shape for name, x in feed.items()})
    _assert_close(interpret(fixed, [*feed.values()]), expected, limit, "fixed")
    return network


def _assert_close(actual, expected, limit, run):
    for number, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), (number, run)
        assert relative_error([ours], [theirs]) <= limit, (number, run)
