from fuzz.quantized import faults


def test_random_quantized_graphs_give_the_references_integers():
    assert [fault for seed in range(5) for fault in faults(seed)] == []
