"""Small networks with open sizes, and their libraries, whose kernels have no schedule."""

import functools

import numpy as np
import onnx.parser
import onnxruntime

from tenset.backend.export import export
from tenset.backend.family import Family
from tenset.backend.kernel import compile_open
from tenset.backend.link_open import link_open
from tenset.backend.targets import host_target
from tenset.frontend.importer import import_network

# A cache that grows, a sum that swaps, and a cache that only the first step makes, as a merged
# decoder has. A token outside the table fails the step after the cache has been written.
DECODER = """
decoder (int64[batch, new] ids, float[batch, 2, past, 1] "past_key_values.0.key",
         float[batch, 2] total, float[batch, heard] "past_key_values.0.encoder", bool[1] is_cached)
    => (float[batch, 2] y, float[batch, 2, all, 1] "present.0.key", float[batch, 2] next_total,
        float[batch, heard] "present.0.encoder")
    <float[4, 2] table = {1, 2, 3, 4, 5, 6, 7, 8}, int64[1] last = {3}, int64[2] tail = {2, 3}> {
  rows = Gather(table, ids)
  turned = Transpose<perm = [0, 2, 1]>(rows)
  keys = Unsqueeze(turned, last)
  "present.0.key" = Concat<axis = 2>("past_key_values.0.key", keys)
  y = ReduceSum<keepdims = 0>("present.0.key", tail)
  next_total = Add(total, y)
  "present.0.encoder" = If(is_cached) <
    then_branch = a () => (float[0, 1] none) { none = Constant<value = float[0, 1] {}>() },
    else_branch = b () => (float[batch, new] made) { made = Cast<to = 1>(ids) }>
}
"""


def model_of(text):
    return onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]>' + text)


def network_of(text, **options):
    return import_network(model_of(text), "model.onnx", **options)


def reference_of(text):
    """A function of the inputs, by ONNX Runtime."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model_of(text).SerializeToString(), options)
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))


@functools.cache
def plain_family(graph):
    return Family(graph.output.name, (compile_open(graph, (), host_target()),))


def executable_of(network):
    families = {node.graph: plain_family(node.graph) for node in network.nodes}
    return link_open(network, families, host_target())


def exported(network, folder):
    export(executable_of(network), path := folder / "model.so")
    return path


def assert_same(outputs, expected):
    for ours, theirs in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6, strict=True)
