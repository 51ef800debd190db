"""ResNet-50 and MobileNetV2 name what is in photographs that did not calibrate them."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.published_models.engines import Engine
from benchmarks.quantized_models.photographs import CLASSES, FOR_CALIBRATION, SIDE, crops
from benchmarks.quantized_models.quantizers import to_static_int8
from benchmarks.quantized_models.trained import write_mobilenetv2, write_resnet50
from benchmarks.quantized_models.workload import Case, Scores, Task, Workload, cosines

_CALIBRATING_CROPS, _SCORED_CROPS = 3, 20  # of each photograph


def _quantize(weight_bits: int, original: Path, path: Path) -> None:
    images = (image for name in FOR_CALIBRATION for image in crops(name, _CALIBRATING_CROPS))
    to_static_int8(original, path, ({"image": image} for image in images), weight_bits)


def _cases(_: Path) -> Iterator[Case]:
    feed = {"image": next(crops("chelsea.png", 1))}
    yield Case(f"1 image of {SIDE} x {SIDE}", lambda engine: partial(engine.run, feed, ["logits"]))


def _logits(engine: Engine) -> np.ndarray:
    images = (image for name in CLASSES for image in crops(name, _SCORED_CROPS))
    return np.stack([engine.run({"image": image}, ["logits"])[0][0].copy() for image in images])


def _score(logits: np.ndarray, float_logits: np.ndarray) -> Scores:
    found = logits.argmax(axis=1)
    by_photograph = zip(found.reshape(-1, _SCORED_CROPS), CLASSES.values(), strict=True)
    return {
        "top class is right": np.concatenate([np.isin(*pair) for pair in by_photograph]),
        "top class is the float model's": found == float_logits.argmax(axis=1),
        "cosine with the float logits": cosines(logits, float_logits),
    }


def _workload(name: str, write: Callable[[Path], None]) -> Workload:
    task = Task(name, write, _cases, _logits, _score)
    return Workload(task, partial(_quantize, 8), quantize_to_7_bits=partial(_quantize, 7))


RESNET50 = _workload("resnet50", write_resnet50)
MOBILENETV2 = _workload("mobilenetv2", write_mobilenetv2)
