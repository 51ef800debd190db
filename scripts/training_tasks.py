"""The tasks of the shipped records: those of built-in networks at unusual sizes, and of any tuned
models. None is like a task of the networks by which the cost model is judged."""

import itertools
import math
import random
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence

import quantized_networks

from tenset.backend.targets import dots_of
from tenset.frontend import zoo
from tenset.frontend.importer import import_network
from tenset.program.graph import ComputeGraph
from tenset.program.operators.attention import attention_of
from tenset.program.operators.contraction import contraction_of
from tenset.program.operators.recognise import signature
from tenset.program.target import Target
from tenset.program.task import Task
from tenset.tuning.imported import built_in_tasks, tasks_of

_SOURCES = (
    ("resnet_18", (1, 3, 176, 176)),
    ("resnet_18", (2, 3, 72, 104)),
    ("wide_resnet_50", (1, 3, 112, 112)),
    ("resnext_50", (1, 3, 136, 136)),
    ("mobilenet_v3", (1, 3, 160, 160)),
    ("mobilenet_v3", (1, 3, 288, 288)),
    ("inception_v3", (1, 3, 235, 235)),
    ("densenet_121", (1, 3, 176, 176)),
    ("vgg_16", (1, 3, 40, 40)),
    ("resnet3d_18", (1, 3, 12, 12, 8)),
    ("dcgan", (1, 3, 32, 32)),
    ("bert_tiny", (1, 1)),
    ("bert_tiny", (1, 3)),
    ("bert_tiny", (1, 133)),
    ("bert_tiny", (3, 7)),
    ("bert_medium", (1, 12)),
)
_HELD_OUT = (
    *(("resnet_50", (1, 3, size, size)) for size in (224, 240, 256)),
    ("mobilenet_v2", (1, 3, 224, 224)),
    ("bert_base", (1, 128)),
)
# MiniLM and BERT-base are held out at every length: by their widths, and their count of heads.
_HELD_OUT_WIDTHS = [{width * times for times in (1, 2, 3, 4)} for width in (384, 768)]
_HELD_OUT_HEADS = 12
_GROWTH = {2: 5, 4: 16, 5: 4}  # by rank: tokens or pixels for each step of the seed
_MAX_FLOPS, _MAX_ELEMENTS = 6e8, 6e6  # of one task; larger ones take long and teach the same


def _grown(shape: tuple[int, ...], seed: int) -> tuple[int, ...]:
    """So that logs differ in their tasks. A single token stays one."""
    axes, growth = (1,) if len(shape) == 2 else (2, 3), _GROWTH[len(shape)] * (seed % 8)
    return tuple(size + growth * (at in axes and size > 1) for at, size in enumerate(shape))


def float_tasks(seed: int) -> Iterator[Sequence[Task]]:
    for name, shape in _SOURCES:
        yield tasks_of(import_network(zoo.build(name, input_shape=_grown(shape, seed)), name))


def quantized_tasks(seed: int, target: Target) -> Iterator[Sequence[Task]]:
    for name, shape, mode in quantized_networks.SOURCES:
        model = quantized_networks.quantized(name, _grown(shape, seed), mode)
        tasks = tasks_of(import_network(model, name, dots=dots_of(target)))
        yield [task for task in tasks if any(x.dtype.is_integer for x in task.graph.stages)]


def _products(graph: ComputeGraph) -> Iterator[tuple[int, int, int]]:
    """The rows, columns and terms of each, in any type and whatever it is joined with."""
    for product in filter(None, map(contraction_of, graph.stages)):
        stage = product.stage
        terms = product.products * math.prod(axis.extent for axis in stage.reduce_axes)
        yield stage.size // stage.shape[-1], stage.shape[-1], terms


def _marks(graph: ComputeGraph) -> set[Hashable]:
    own = signature(graph)
    return {own, *([own[:-1]] if isinstance(own, tuple) else []), *_products(graph)}


def _is_of_encoder(graph: ComputeGraph) -> bool:
    if attention := attention_of(graph):
        return any(axis.extent == _HELD_OUT_HEADS for axis in attention.batch_axes)
    sizes = [set(each[1:]) for each in _products(graph)] or [set(graph.output.shape[-1:])]
    return any(own <= widths for own in sizes for widths in _HELD_OUT_WIDTHS)


def training_tasks(
    sources: Iterable[Sequence[Task]], seed: int, tasks_of_a_network: int
) -> tuple[Task, ...]:
    """From each source, one task of each kind in turn, so that rare kinds are not crowded out."""
    generator, chosen = random.Random(seed), {}
    graphs = [task.graph for source in _HELD_OUT for task in built_in_tasks(*source)]
    held_out = {mark for graph in graphs for mark in (signature(graph), *_products(graph))}
    for tasks in sources:
        kinds: dict[str, list[Task]] = {}
        for task in sorted(tasks, key=lambda _: generator.random()):
            graph = task.graph
            if (
                held_out.isdisjoint(_marks(graph))
                and not _is_of_encoder(graph)
                and graph.digest not in chosen
                and graph.flops <= _MAX_FLOPS
                and max(stage.size for stage in graph.stages) <= _MAX_ELEMENTS
                and (graph.main_stage.reduce_axes or generator.random() < 1 / 3)  # few programs
            ):
                kinds.setdefault(re.sub(r"[\dx]{4,}|\d+(?= |$|-)| \+.*", "", task.name), []).append(
                    task
                )
        # Matmuls and 1x1 convolutions are one kind each, and most of all networks' time.
        queues = [*kinds.values(), *(own[::-1] for own in kinds.values() if len(own) > 3)]
        in_turn = filter(None, itertools.chain(*itertools.zip_longest(*queues)))
        distinct = {task.graph.digest: task for task in in_turn}
        chosen |= dict(itertools.islice(distinct.items(), tasks_of_a_network))
    return tuple(generator.sample(list(chosen.values()), len(chosen)))
