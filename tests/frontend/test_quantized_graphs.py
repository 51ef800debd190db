import numpy as np

from fuzz.quantized import faults
from tenset.frontend.importer import import_network
from tests.compiling import TARGETS, compiled
from tests.one_node import model_of


def test_random_quantized_graphs_give_the_references_integers():
    assert [fault for seed in range(4) for fault in faults(seed)] == []


def test_layers_that_share_a_quantized_weight_store_it_once(monkeypatch):
    model = model_of(
        "uint8[2,64] x",
        "a = QLinearMatMul(x, s, z, w, s, z, s, z)\ny = QLinearMatMul(a, s, z, w, s, z, s, z)",
        w=np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8),
        s=np.float32(0.01),
        z=np.uint8(128),
    )
    monkeypatch.setattr("tests.compiling.run_in_process", lambda executable: executable)
    assert compiled(import_network(model, "test"), max(TARGETS)).weights_bytes < 1.2 * 64 * 64
