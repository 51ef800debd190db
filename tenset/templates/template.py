"""Templates: functions that build a computation, and schedule it as a config says."""

import functools
import inspect
import math
import operator
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import orjson

from tenset.api.arguments import FileName, file_errors, path_of
from tenset.api.program import Program
from tenset.backend.cuda.source import check_limits
from tenset.errors import InstantiationError, ProgramError, TensetError
from tenset.program import task as internal
from tenset.program.graph import ComputeGraph
from tenset.program.nest import loop_nest
from tenset.program.steps import binds_threads
from tenset.program.target import Target
from tenset.templates.config import Config, json_text
from tenset.templates.config_log import ConfigRecord, read_configs, short_name, task_key
from tenset.templates.knobs import Knob
from tenset.templates.space import ConfigSpace, Instance, Template

_TRIES, _FALLBACK_SAMPLES = 1000, 256

Function = Callable[..., Program]


class TemplateFunction:
    def __init__(self, function: Function, name: str) -> None:
        self.__module__, self.__doc__ = function.__module__, function.__doc__
        self._function, self.name = function, name

    def task(self, /, *args: Any, **kwargs: Any) -> "TemplateTask":
        """They follow the config. Logs name the task by all of them, defaults too, in order."""
        try:
            bound = inspect.signature(self._function).bind(None, *args, **kwargs)
        except TypeError as error:
            raise TensetError(f"{self}: {error}; give task() all but the config") from None
        bound.apply_defaults()
        if only_by_name := kwargs.keys() & bound.kwargs:
            raise TensetError(f"{self}: a log cannot name {min(only_by_name)}; make it positional")
        return TemplateTask(self, bound.args[1:])

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TensetError(f"{self} needs a config; use .task(...).apply_best(log) or .instantiate")

    def __reduce__(self) -> str:
        """Pickles find it by its name in its module, as they do a function."""
        return self._function.__qualname__

    def __repr__(self) -> str:
        return f"<template {self.name}>"


def template(function: Function | str) -> Any:
    """`@template`, or `@template("name")` to choose the name in logs."""
    if isinstance(function, str):
        return functools.partial(TemplateFunction, name=function)
    if not callable(function):
        raise TensetError("template marks a function; write @tenset.template above its def")
    return TemplateFunction(function, function.__name__)


class Space:
    """A task's configs, by number. None exists until it is asked for."""

    def __init__(self, space: ConfigSpace) -> None:
        self._space = space

    def __len__(self) -> int:
        return self._space.size

    def __getitem__(self, index: int) -> Config:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no config {index:,} in a space of {len(self):,}")
        number = operator.index(index) % len(self)
        return Config(self._space.knobs, self._space.values(number), number)

    def __iter__(self) -> Iterator[Config]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        sizes = (f"{name}: {knob.size:,}" for name, knob in self._space.knobs.items())
        return f"<Space of {len(self):,} configs ({', '.join(sizes)})>"


class TemplateTask:
    """A template with its arguments."""

    def __init__(self, function: TemplateFunction, args: tuple[Any, ...]) -> None:
        self._function, self._args = function, args
        logged = orjson.loads(json_text(args))
        self._key = task_key(function.name, logged, {})
        defined, self._graph, self._working = self._discover()
        self._template = Template(function.name, logged, {}, ConfigSpace(defined), self._write)
        self.space = Space(self._template.space)
        self._is_for_gpu = binds_threads(self.instantiate(self._first()).steps)

    def instantiate(self, config: Config | int) -> Program:
        """Raises InstantiationError if the template, or one of its steps, refuses the config."""
        space = self._template.space
        if isinstance(config, Config):
            logged = [(name, config._knobs[name].kind, config._values[name]) for name in config]
            if (number := space.find(logged)) is None:
                raise TensetError(f"{config} is not in the space of {self}; take one from .space")
            config = number
        return self._run(self.space[config])

    def apply_best(self, log: FileName) -> Program:
        """The log's fastest config for this task; without one, a warning and the fallback."""
        path, here = path_of(log), "\0"
        with suppress(TensetError):  # a GPU's log can be read without one
            here = str(self._target())
        records = [each for each in self._records(path) if each.latency_seconds < math.inf]
        for record in sorted(
            records, key=lambda r: (not r.target.startswith(here), r.latency_seconds)
        ):
            if (number := self._template.space.find(record.knobs)) is not None:
                try:
                    return self.instantiate(number)
                except InstantiationError:  # the template has changed since
                    continue
        if records:
            cause = "is from before the template changed, so it has no config"
        elif path.exists():
            cause = "has no working config"
        else:
            cause = "does not exist, so there is no config"
        warnings.warn(
            f"{path}: {cause} for {short_name(self._key)}; using a fallback, which may be slow",
            stacklevel=2,
        )
        return self.instantiate(self._fallback())

    def _target(self) -> Target:
        from tenset.backend.targets import host_target
        from tenset.measure.gpu_trial import gpu_target

        return gpu_target() if self._is_for_gpu else host_target()

    def _records(self, log: Path) -> list[ConfigRecord]:
        with file_errors():
            records = read_configs(log) if log.exists() else ()
            return [each for each in records if each.key == self._key]

    def _first(self) -> int:
        return self._template.space.find(self._working) or 0

    def _fallback(self) -> int:
        """The shipped cost model's favourite of a few. It knows no GPU."""
        if self._is_for_gpu:
            return self._first()
        from tenset.backend.targets import host_target
        from tenset.learning.models.table import load_model, shipped_model_path
        from tenset.program.machine import machine_of
        from tenset.runtime.cores import default_threads
        from tenset.templates.template_search import describe

        size, machine = len(self.space), machine_of(host_target(), default_threads())
        numbers = random.Random(0).sample(range(size), min(size, _FALLBACK_SAMPLES))
        numbers.append(self._first())
        scores = describe(self._template, machine, load_model(shipped_model_path()), numbers).scores
        return numbers[-1 if np.isnan(scores).all() else np.nanargmax(scores)]

    def _discover(self) -> tuple[dict[str, Knob], ComputeGraph, list[tuple[str, str, Any]]]:
        """Runs the function until a config gets to its end, and so has met every knob."""
        defined: dict[str, Knob] = {}
        choose: Callable[[int], int] = lambda _: 0  # noqa: E731
        generator, causes = random.Random(0), []
        for _ in range(_TRIES):
            config = Config(defined, {}, choose=choose)
            try:
                graph = self._run(config)._graph
            except InstantiationError as error:
                choose = generator.randrange
                causes.append(error)
                continue
            return defined, graph, [(n, defined[n].kind, v) for n, v in config._values.items()]
        raise InstantiationError(
            f"{short_name(self._key)}: none of {_TRIES:,} configs gave a program ({causes[0]}); "
            "correct the template, or narrow its knobs"
        )

    def _run(self, config: Config) -> Program:
        try:
            program = self._function._function(config, *self._args)
            if isinstance(program, Program) and binds_threads(program.steps):
                check_limits(loop_nest(program._graph, program.steps))
        except ProgramError as error:
            raise InstantiationError(str(error)) from error
        if not isinstance(program, Program):
            raise TensetError(
                f"template {self._function.name} returned a {type(program).__name__}; "
                "return the tenset.Program that it scheduled"
            )
        return program

    def _write(self, values: Mapping[str, Any]) -> Instance:
        """A knob may change the stages between the inputs and the output, as packing does."""
        program = self._run(Config(self._template.space.knobs, values))
        graph = program._graph
        if _ports(graph) != _ports(self._graph):
            raise InstantiationError("its inputs or its output differ from those of other configs")
        return Instance(internal.Program(graph.digest, program.steps), graph)

    def __reduce__(self) -> tuple[Any, ...]:
        return TemplateTask, (self._function, self._args)

    def __repr__(self) -> str:
        return f"<TemplateTask {short_name(self._key)}>"


def _ports(graph: ComputeGraph) -> list[tuple]:
    return [(each.shape, each.dtype, each.is_weight) for each in (*graph.inputs, graph.output)]
