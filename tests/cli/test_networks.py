import json

import onnx
import pytest

from tenset.frontend import zoo


def test_lists_every_network(call_tenset):
    result = call_tenset("networks", "--batch-size", 4, "--json")
    networks = json.loads(result.stdout)["networks"]
    assert len(networks) == 15
    assert networks["inception_v3"] == {"shape": [4, 3, 299, 299]}
    assert all(name in result.stderr for name in networks)


def test_writes_the_network_asked_for(call_tenset, tmp_path):
    flags = ["--input-shape", "input0=2,3,64,64", "--seed", 3, "--json"]
    result = call_tenset("networks", "mobilenet-v2", *flags, cwd=tmp_path)
    written = onnx.load(tmp_path / json.loads(result.stdout)["output"])
    assert written == zoo.build("mobilenet_v2", input_shape=(2, 3, 64, 64), seed=3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["resnet50"], "did you mean resnet_50"),
        (["--output", "x.onnx"], "name one network"),
        (["dcgan", "--output", "missing/x.onnx"], "cannot be written"),
        (["mobilenet_v2", "--input-shape", "x=1,3,32,32"], "its input is input0"),
    ],
)
def test_bad_request_gets_one_line_and_no_file(call_tenset, tmp_path, arguments, cause):
    result = call_tenset("networks", *arguments, cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and cause in line
    assert not list(tmp_path.iterdir())
