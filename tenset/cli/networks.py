"""`tenset networks`: list the built-in networks, or write one as an ONNX file."""

import argparse
from pathlib import Path
from typing import Any

from tenset.cli.flags import add_file, add_number, add_seed
from tenset.cli.values import named_shape
from tenset.errors import TensetError
from tenset.frontend import zoo
from tenset.system.files import replacing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("network", nargs="?", default="all", help="the one to write; without it, all are listed")
    add_number(parser, "--batch-size", "", default=1)
    add("--input-shape", type=named_shape, metavar="SHAPE", help="such as 1,3,256,256")
    add_seed(parser, "of the weights")
    add_file(parser, "--output", "default: NETWORK.onnx")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    names = zoo.resolve(arguments.network)
    if len(names) == 1:
        return _write(names[0], arguments)
    if arguments.output or arguments.input_shape:
        raise TensetError("name one network to write, as in 'tenset networks resnet_50'")
    shapes = {name: zoo.default_shape(name, arguments.batch_size) for name in names}
    print(f"{'network':<16}{'shape':<19}description")
    for name, shape in shapes.items():
        print(f"{name:<16}{','.join(map(str, shape)):<18} {zoo.summary(name)}")
    return {"networks": {name: {"shape": shape} for name, shape in shapes.items()}}


def _write(name: str, arguments: argparse.Namespace) -> dict[str, Any]:
    output = arguments.output or Path(f"{name}.onnx")
    input_name, shape = arguments.input_shape or ("", None)
    with replacing(output) as draft:
        model = zoo.build(name, arguments.batch_size, shape, arguments.seed)
        actual_name = model.graph.input[0].name
        if input_name not in ("", actual_name):
            raise TensetError(f"{name} has no input {input_name!r}; its input is {actual_name}")
        size_bytes = draft.write_bytes(model.SerializeToString())
    print(f"Wrote {name} to {output} ({size_bytes / 1e6:,.0f} MB)")
    shape = shape or zoo.default_shape(name, arguments.batch_size)
    return {"networks": {name: {"shape": shape}}, "output": str(output)}
