import math
import subprocess
import sys
import tempfile

import numpy as np
import onnx
import onnxruntime
import pytest

from tenset.errors import TensetError
from tenset.frontend import zoo
from tenset.frontend.zoo.builder import Builder
from tenset.frontend.zoo.vgg import _adaptive_pool


def bert_parameters(layers, size):
    embeddings = (30522 + 512 + 2 + 2) * size
    return embeddings + layers * (12 * size * size + 13 * size) + size * size + size


# As torchvision and transformers count them; the rest follow from their configurations.
PARAMETERS = {
    "resnet_18": 11_689_512,
    "resnet_50": 25_557_032,
    "wide_resnet_50": 68_883_240,
    "resnext_50": 25_028_904,
    "mobilenet_v2": 3_504_872,
    "mobilenet_v3": 5_483_032,
    "inception_v3": 23_834_568,
    "densenet_121": 7_978_856,
    "vgg_16": 138_357_544,
    "resnet3d_18": 33_371_472,
    "dcgan": 100 * 16 * 1024 + 16 * (1024 * 512 + 512 * 256 + 256 * 128 + 128 * 3) + 896,
    "bert_tiny": bert_parameters(6, 512),
    "bert_medium": bert_parameters(12, 1024),
    "bert_base": 109_482_240,
    "bert_large": 335_141_888,
}
# Billions of multiply-adds, from torchvision's tables. They pin the strides and paddings.
MULTIPLY_ADDS = {
    "resnet_18": 1.814,
    "resnet_50": 4.089,
    "wide_resnet_50": 11.398,
    "resnext_50": 4.23,
    "mobilenet_v2": 0.301,
    "mobilenet_v3": 0.217,
    "inception_v3": 5.713,
    "densenet_121": 2.834,
    "vgg_16": 15.47,
}
# A folded batch norm leaves one number for each channel, where it had two parameters.
COUNTED = {"constant": 0, "running_mean": 0, "running_variance": 0, "folded_batch_norm": 2}


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    with tempfile.TemporaryDirectory() as folder:  # ten times as quick as one message in memory
        onnx.save(model, f"{folder}/m.onnx", save_as_external_data=True)
        return onnxruntime.InferenceSession(f"{folder}/m.onnx", options)


def run(session, seed, **weights):
    (port,) = (each for each in session.get_inputs() if each.name not in weights)
    random = np.random.default_rng(seed)
    if "int" in port.type:
        return session.run(None, {port.name: random.integers(0, 30522, port.shape), **weights})
    return session.run(None, {port.name: random.standard_normal(port.shape, np.float32), **weights})


@pytest.fixture
def large_weights(monkeypatch):
    """They become inputs. Copying them into the model and out again takes longer than all else."""
    weights, constant = {}, Builder.constant

    def set_aside(builder, values, role="constant"):
        if values.size < 1 << 16:
            return constant(builder, values, role)
        weights[name := f"{role}.large.{len(weights)}"] = values
        return builder.input(name, values.shape)

    monkeypatch.setattr(Builder, "constant", set_aside)
    return weights


def sizes_of(port):
    return tuple(size.dim_value for size in port.type.tensor_type.shape.dim)


@pytest.mark.parametrize("name", zoo.NAMES)
def test_network_has_its_parameters_and_an_output_that_follows_its_input(name, large_weights):
    model = zoo.build(name, input_shape=(1, 16) if "bert" in name else None)
    shapes = {weight.name: weight.dims for weight in model.graph.initializer}
    shapes |= {weight: values.shape for weight, values in large_weights.items()}
    assert PARAMETERS[name] == sum(
        math.prod(shape) * COUNTED.get(weight.split(".")[0], 1) for weight, shape in shapes.items()
    )
    ports = list(model.graph.output)
    layers = ("Conv", "ConvTranspose", "Gemm", "MatMul")
    inner = [node.output[0] for node in model.graph.node if node.op_type in layers]
    model.graph.output.extend(onnx.ValueInfoProto(name=each) for each in inner if each != "output")
    session = session_of(model)
    first, second = (run(session, seed, **large_weights) for seed in (0, 1))

    for port, one, other in zip(ports, first, second, strict=False):
        assert one.shape == sizes_of(port)
        assert abs(one - other).max() > 0.01 * abs(one).max()  # ten times a check's tolerance
    if name in MULTIPLY_ADDS:
        sizes = {port.name: each.size for port, each in zip(model.graph.output, first, strict=True)}
        fan_in = {weight: math.prod(shape[1:]) for weight, shape in shapes.items()}
        nodes = (node for node in model.graph.node if node.op_type in layers)
        work = sum(sizes[node.output[0]] * fan_in[node.input[1]] for node in nodes)
        assert round(work / 1e9, 3) == MULTIPLY_ADDS[name]
    for activations in first:
        assert 0.05 < activations.std() < 50
        assert abs(activations[activations != 0]).min() > np.finfo(np.float32).tiny


@pytest.mark.parametrize(
    ("name", "shape", "output_shape"),
    [
        ("resnet_18", (2, 3, 37, 53), (2, 1000)),
        ("mobilenet_v3", (3, 3, 1, 1), (3, 1000)),
        ("inception_v3", (1, 3, 75, 80), (1, 1000)),
        ("densenet_121", (1, 3, 29, 47), (1, 1000)),
        ("dcgan", (2, 3, 80, 16), (2, 3, 80, 16)),
        ("bert_tiny", (3, 7), (3, 7, 512)),
    ],
)
def test_other_shapes_give_valid_models(name, shape, output_shape):
    model = zoo.build(name, input_shape=shape)
    onnx.checker.check_model(model, full_check=True)
    assert run(session_of(model), 0)[0].shape == output_shape


def test_vgg_pools_uneven_windows_as_pytorch_does():
    builder = Builder("pool", 0)
    builder.output("y", _adaptive_pool(builder, builder.input("x", (1, 2, 8, 14))))
    x = np.random.default_rng(0).standard_normal((1, 2, 8, 14), np.float32)
    rows = (x[:, :, :-1] + x[:, :, 1:]) / 2
    expected = (rows[..., ::2] + rows[..., 1::2]) / 2
    np.testing.assert_allclose(run(session_of(builder.model), 0)[0], expected, atol=1e-6)


def test_weights_follow_the_seed_and_not_the_batch():
    one, four = zoo.build("mobilenet_v2"), zoo.build("mobilenet_v2", batch_size=4)
    assert sizes_of(four.graph.input[0]) == (4, 3, 224, 224)
    assert one.graph.initializer == four.graph.initializer
    assert one.graph.initializer != zoo.build("mobilenet_v2", seed=1).graph.initializer


@pytest.mark.parametrize(
    ("name", "batch_size", "shape", "cause"),
    [
        ("resnet_50", 1, (1, 224, 224, 3), "channels"),
        ("resnet_50", 1, (3, 224, 224), "needs 4 sizes"),
        ("resnet_50", 1, (0, 3, 224, 224), "at least 1"),
        ("resnet_50", 4, (2, 3, 224, 224), "--batch-size is 4"),
        ("resnet_50", 10**9, None, "elements"),
        ("inception_v3", 1, (1, 3, 74, 74), "too small"),
        ("densenet_121", 1, (1, 3, 28, 28), "too small"),
        ("vgg_16", 1, (1, 3, 31, 31), "too small"),
        ("bert", 1, (1, 513), "at most 512"),
        ("dcgan", 1, (1, 3, 70, 70), "multiples of 16"),
        ("dcgan", 1, (1, 3, 4096, 4096), "up to 1024"),
        ("all", 1, None, "name one"),
    ],
)
def test_impossible_request_names_its_cause(name, batch_size, shape, cause):
    with pytest.raises(TensetError, match=cause):
        zoo.build(name, batch_size, shape)


def test_names_have_aliases_and_a_close_match():
    assert zoo.resolve("resnet-50") == ["resnet_50"]
    assert zoo.resolve("bert") == ["bert_base"]
    assert zoo.resolve("all") == list(PARAMETERS)
    with pytest.raises(TensetError, match="did you mean densenet_121"):
        zoo.resolve("densenet121")


def test_names_need_no_heavy_library():
    code = "import sys, tenset.frontend.zoo; print({'numpy', 'onnx', 'tvm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
