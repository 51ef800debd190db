import argparse
import inspect
import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx
import pytest

import tenset
from tenset.cli import tune
from tenset.measure.reference import open_reference, relative_error
from tests.models_for_tests import model_of

MODEL = model_of("float[N,24] x", "m = MatMul(x, w) y = Relu(m)", w=(24, 40))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, quick_runs):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_model_in_memory_is_tuned_and_exported_in_silence_and_stays_as_it_was(folder, capfd):
    before, events = MODEL.SerializeToString(), []
    result = tenset.compile(MODEL, "m.so", input_shape=(3, 24), n_trials=4, progress=events.append)
    assert capfd.readouterr() == ("", "") and MODEL.SerializeToString() == before
    assert (result.trials, result.tuned_tasks, result.output) == (4, 1, "m.so")
    assert {path.name for path in folder.iterdir()} == {
        "m.so",
        "m.h",
        result.log_file,
        f"{result.log_file}.tasks",
    }
    x = np.random.default_rng(0).standard_normal((3, 24), np.float32)
    assert relative_error([tenset.load("m.so")(x)], open_reference(MODEL, 1, "m")([x])) < 1e-5
    counts = [event.trials for event in events if event.trials is not None]
    assert counts == sorted(set(counts)) and counts[-1] == 4
    assert sum(event.level == 2 for event in events) == 4
    assert (str(events[-1]), events[-1].level) == ("Wrote m.so", 0)
    again = tenset.compile(MODEL, input_shape={"x": [3, 24]}, eval_only=True)
    assert again.estimated_latency_ms == result.estimated_latency_ms


def test_it_returns_what_the_command_prints(call_tenset):
    onnx.save(MODEL, path := Path("resnet_50"))  # a path is a file, whatever its name
    result = asdict(tenset.compile(path, batch_size=2, n_trials=0))
    words = "tune", "--network", path, "--batch-size", 2, "--n-trials", 0, "--json"
    printed = json.loads(call_tenset(*words).stdout)
    assert list(printed) == list(result) and result["tasks"] == 1
    timed = {"search_seconds", "latency_ms", "onnxruntime_latency_ms", "noisy"}
    assert {key for key in result if printed[key] != result[key]} <= timed


def test_every_flag_is_an_argument_with_the_same_default():
    tune.add_arguments(parser := argparse.ArgumentParser())
    flags = vars(parser.parse_args(["--network", "x"]))
    arguments = inspect.signature(tenset.compile).parameters
    only_in_python = {"progress", "example_inputs", "dynamic_shapes"}
    assert flags.keys() - {"verbose"} == arguments.keys() - only_in_python
    for name in flags.keys() - {"verbose", "network", "result_file"}:
        assert (flags[name] or None) == (arguments[name].default or None), name


def test_an_error_in_the_callback_ends_the_run_and_keeps_its_trials(folder):
    def stop(event):
        if event.trials:
            raise KeyError("enough")

    with pytest.raises(KeyError, match="enough"):
        tenset.compile(MODEL, "m.so", batch_size=1, num_measure_per_iter=2, progress=stop)
    assert len(tenset.load_records("model-B1-llvm.json")) == 2
    assert not list(folder.glob("*.so")) + list(folder.glob(".*"))


def without_its_weights():
    model = onnx.ModelProto()
    model.CopyFrom(MODEL)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "weights")
    return model


@pytest.mark.parametrize(
    ("network", "options", "words"),
    [
        (b"\x08", {}, "type bytes is no network"),
        (onnx.ModelProto(), {}, "pass a whole ONNX model"),
        (without_its_weights(), {}, "pass its path"),
        ("all", {}, "several networks"),
        ("absent.onnx", {}, "absent.onnx: no such file"),
        (Path("dcgan"), {}, "dcgan: no such file"),
        (MODEL, {"n_trials": -1}, "n_trials must be a whole number"),
        (MODEL, {"n_trials": 2.5}, "n_trials must be a whole number"),
        (MODEL, {"n_trials": True}, "n_trials must be a whole number"),
        (MODEL, {"eval_only": "no"}, "eval_only must be True or False"),
        (MODEL, {"example_input": [[1.0, 2.0]]}, "one array, or a dict of arrays"),
        (MODEL, {"threads": 1025}, "threads must be a whole number from 1 to 1024"),
        (MODEL, {"seed": None}, "seed must be a whole number"),
        (MODEL, {"time_budget": "2m"}, "time_budget must be a positive number of seconds"),
        (MODEL, {"run_timeout": float("nan")}, "run_timeout must be a positive"),
        (MODEL, {"input_shape": "1;24"}, "input_shape must be like"),
        (MODEL, {"input_shape": (1, -1)}, "each size in input_shape"),
        (MODEL, {"tuner": "best"}, "tuner must be one of xgb,"),
        (MODEL, {"output": 3}, "is not a file's name"),
        (MODEL, {"output": "absent/m.so"}, "absent/m.so: cannot be written"),
        (MODEL, {"example_inputs": (np.ones(3),)}, r"for a torch.nn.Module .*tenset\[torch\]"),
        (MODEL, {"example_inputs": "a.so", "output": "b.so"}, "takes one output"),
        (MODEL, {"dynamic_shapes": {}}, "for a torch.nn.Module"),
        (MODEL, {"progress": True}, "progress must be a function"),
        (MODEL, {"eval_only": True, "continue_tuning": True}, "give only one"),
    ],
)
def test_bad_arguments_get_one_line_and_write_nothing(network, options, words, folder):
    with pytest.raises(tenset.TensetError, match=words) as raised:
        tenset.compile(network, **options)
    assert "\n" not in str(raised.value) and not list(folder.iterdir())


def test_an_example_is_an_array_or_a_dict_of_them():
    model, x = model_of("float[3] x", "y = Log(x)"), np.float32([-1, -2, -3])
    for example in (x, {"x": x.tolist()}):
        assert tenset.compile(model, example_input=example, n_trials=0).unchecked_outputs == ["y"]
    with pytest.raises(tenset.TensetError, match=r"^example_input: .*shape \(2,\)"):
        tenset.compile(model, example_input=x[:2], n_trials=0)
