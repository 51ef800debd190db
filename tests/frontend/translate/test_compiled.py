"""The operators of this folder as kernels and in a library, held to the interpreter."""

import numpy as np

from tenset.frontend.importer import import_network
from tenset.frontend.interpret import interpret
from tenset.runtime.library import load
from tests.runtime.open_networks import exported

MODEL = """(float[1, 5, h, w] x, float[1, k, 4] boxes, float[1, 1, k] scores)
    => (aligned, adaptive, warped, spectrum, distinct, written, noise) {
    kept = NonMaxSuppression(boxes, scores, most, iou)
    images = Gather<axis = 1>(kept, zero)  places = Gather<axis = 1>(kept, two)
    rows = Squeeze(boxes, first)  rois = Gather(rows, places)
    aligned = RoiAlign<output_height = 2, sampling_ratio = 2>(x, rois, images)
    adaptive = RoiAlign<output_width = 2>(x, rois, images)
    grid = Reshape(boxes, pairs)
    warped = GridSample<padding_mode = "reflection">(x, grid)
    signal = Reshape(scores, line)  spectrum = DFT(signal)
    distinct = Unique(scores)
    column = Unsqueeze(places, last)  written = ScatterND<reduction = "add">(rows, column, rois)
    noise = RandomNormalLike<seed = 1.0>(x)
}"""


def test_a_library_gives_the_interpreters_results(parse_onnx, random, tmp_path):
    model = parse_onnx(
        MODEL, most=[9], iou=np.float32([0.3]), zero=0, two=2, first=[0], last=[1],
        pairs=[1, -1, 2, 2], line=[1, -1, 1],
    )  # fmt: skip
    network = import_network(model, "model.onnx")
    library = load(exported(network, tmp_path), threads=1, seed=0)
    for run, (h, w, k) in enumerate([(7, 5, 23), (1, 1, 1)]):
        shapes = (1, 5, h, w), (1, k, 4), (1, 1, k)
        inputs = [random.uniform(-1, 6, shape).astype(np.float32) for shape in shapes]
        pairs = list(zip(library(*inputs), interpret(network, inputs), strict=True))
        for ours, theirs in pairs[: -1 if run else None]:  # later runs draw other numbers
            np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4, strict=True)
