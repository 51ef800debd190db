import pytest

import tenset
from tenset.tuning.quantizing.phase import quantize_phase


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def quantize(monkeypatch):
    """`tenset.compile` up to the quantized file. It returns the cost."""

    def only_quantize(strategy):
        return quantize_phase(strategy.options, 1, strategy.progress, strategy.log.path)[1], None

    monkeypatch.setattr("tenset.tuning.tune.tune", only_quantize)

    def run(network, kind="int8", examples=None, **flags):
        return tenset.compile(network, quantize=kind, example_input=examples, **flags)

    return run
