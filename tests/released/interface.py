"""What this tenset offers to programs, as lines of text: names, arguments, flags and JSON keys."""

import argparse
import importlib
import inspect
import json
import shutil
import zipfile
from pathlib import Path

import onnx

import tenset
from tenset import cli
from tenset.runtime.library import Library
from tenset.runtime.state import State
from tenset.templates.config import Config
from tenset.templates.template import Space, TemplateFunction, TemplateTask
from tests.models_for_tests import model_of
from tests.released.networks import row_of_an_index

SAMPLES = Path(__file__).parent / "samples"
# The docs describe these, which are returned and never imported.
RETURNED = {
    "config": Config,
    "space": Space,
    "template()": TemplateFunction,
    "template().task()": TemplateTask,
    "load()": Library,
    "load().state()": State,
}
PROTOCOLS = ("__init__", "__call__", "__len__", "__getitem__", "__iter__")


def _arguments(name, function):
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name} takes any {each.kind.description} arguments"
            continue
        if each.kind != each.KEYWORD_ONLY:
            yield f"{name} takes {each.name} at {position}"
        if each.kind != each.POSITIONAL_ONLY:
            yield f"{name} takes {each.name} by name"
        if each.default is not each.empty:
            yield f"{name} has {each.name}={each.default!r}"


def _second_of_compile():
    """The signature cannot show that, for all but a module, a path there is still the output."""
    try:
        tenset.compile("dcgan", "same", log_file="same")
    except tenset.TensetError as error:
        if "named by two flags" in str(error):
            yield "compile takes output at 1"


def python_names():
    yield from _second_of_compile()
    for name, value in (
        {name: getattr(tenset, name) for name in tenset.__all__} | RETURNED
    ).items():
        yield name
        if not inspect.isclass(value):
            yield from _arguments(name, value)
        elif not issubclass(value, Exception):
            for member in {*dir(value), *inspect.get_annotations(value)}:
                function = getattr(value, member, None)
                is_ours = inspect.isfunction(function) or inspect.ismethod(function)
                is_hidden = member == "__init__" and name in RETURNED
                if not member.startswith("_") or (
                    is_ours and member in PROTOCOLS and not is_hidden
                ):
                    yield f"{name}.{member}"
                    yield from _arguments(f"{name}.{member}", function) if is_ours else ()


def _flags(command, parser):
    yield command
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for verb, inner in action.choices.items():
                yield from _flags(f"{command} {verb}", inner)
            continue
        for flag in action.option_strings or [action.dest.upper()]:
            yield f"{command} {flag} takes {1 if action.nargs is None else action.nargs}"
            yield from (f"{command} {flag} {choice}" for choice in action.choices or ())
            if not action.required:
                yield f"{command} {flag} is optional"


def commands():
    for command in cli.COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"tenset.cli.{command.replace('-', '_')}").add_arguments(parser)
        yield from _flags(f"tenset {command}", parser)
    yield from (f"tenset {old} is {new}" for old, new in cli.TENSET_SCRIPT_NAMES.items())
    yield from (f"scripts/{path.name}" for path in (SAMPLES.parents[2] / "scripts").glob("*.py"))


def _keys(path, value):
    if isinstance(value, list):
        for item in value:
            yield from _keys(f"{path}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from _keys(f"{path}.{key}", item)


def json_keys(call_tenset, folder):
    """Runs every command in `folder`, which must be empty."""
    shutil.copytree(SAMPLES, folder, dirs_exist_ok=True)
    onnx.save(row_of_an_index(), folder / "row.onnx")
    onnx.save(model_of("float[2,8] x", "y = MatMul(x, w)", w=(8, 8)), folder / "dense.onnx")
    with zipfile.ZipFile(folder / "gpu.zip", "w") as archive:
        archive.writestr("dataset_gpu/measure_records/t4/a.json", "")
    (folder / "dataset/network_info").mkdir(parents=True)
    shutil.copy(folder / "row_of_an_index.json.tasks", folder / "dataset/network_info")
    lines = [
        "tune --network row.onnx --n-trials 1 --output row.so",
        "tune --network dense.onnx --quantize int8 --n-trials 0",
        "bench row.so --against row.onnx --profile --simulate-cores 4",
        "report mixed.json",
        "make-dataset --logs mixed.json --min-sample-size 1",
        "train --models random",
        "eval-model --model-file xgb.pkl --log-file mixed.json --combine --report",
        "networks dcgan --output dcgan.onnx",
        "records stats mixed.json",
        "records best mixed.json --out-file best.json",
        "records merge mixed.json cnn.json --out-file merged.json",
        "records migrate mixed.json --tasks mixed.json.tasks --out-file migrated.json",
        "print-tasks mixed.json",
        "print-programs row_of_an_index.json --idx 0 --assembly",
        "estimate-latency --network mixed.onnx --log-file mixed.json",
        "dump-programs --size 1",
        "measure-programs",
        "collect",  # it ends when the one small task has no more programs
        "network2measure-records --network row_of_an_index.onnx --batch-size 4",
        "dump-network-info --network dcgan --batch-size 1",
        "download gpu --archive gpu.zip",
    ]
    assert {line.split()[0] for line in lines} == set(cli.COMMANDS)
    for line in lines:
        words = line.split()
        result = call_tenset(*words, "--json", cwd=folder)
        assert result.returncode == 0, f"{line}: {result.stderr}"
        command = " ".join(words[: 1 + (words[0] == "records")])
        yield from _keys(f"tenset {command} --json ", json.loads(result.stdout))
