"""Small ONNX models, written in ONNX's own text syntax, with seeded weights."""

import numpy as np
import onnx.parser
from onnx import numpy_helper

from tenset.frontend.importer import import_network
from tenset.tuning.imported import tasks_of


def model_of(inputs, body, **weights):
    """`body` computes y. `weights` gives each constant's shape."""
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17]> g ({inputs}) => (float[] y) {{ {body} }}'
    )
    generator = np.random.default_rng(0)
    for name, shape in weights.items():
        values = generator.standard_normal(shape, np.float32) / np.float32(
            np.prod(shape[1:]) ** 0.5
        )
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def with_constants(model, **values):
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in values.items()
    )
    return model


def main_task(inputs, body, **weights):
    tasks = tasks_of(import_network(model_of(inputs, body, **weights), "test"))
    return max(tasks, key=lambda task: task.graph.main_stage.iterations)


def small_cnn():
    return model_of(
        "float[1,3,20,20] x",
        """
        a = Conv<pads=[1,1,1,1]>(x, w1, b1)
        b = Relu(a)
        c = Conv<pads=[1,1,1,1]>(b, w2)
        d = Add(b, c)
        e = GlobalAveragePool(d)
        f = Flatten(e)
        y = Gemm<transB=1>(f, w3)""",
        w1=(16, 3, 3, 3),
        b1=(16,),
        w2=(16, 16, 3, 3),
        w3=(10, 16),
    )
