"""TenSet's 15 networks as ONNX graphs with seeded weights. Only `build` imports NumPy and ONNX.

A network is a line in the table below, and a function of the same name in its family's file.
"""

import difflib
import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tenset.errors import TensetError

if TYPE_CHECKING:
    import onnx


@dataclass(frozen=True)
class _Entry:
    family: str
    sample_shape: tuple[int, ...]  # TenSet's first shape, without the batch
    summary: str
    sizes: tuple[int, ...] = (224, 240, 256)  # of images or sequences, in TenSet's dataset
    batch_sizes: tuple[int, ...] = (1, 4, 8)


_IMAGE, _TOKENS, _FEW = (3, 224, 224), (64, 128, 256), (1, 2, 4)
_NETWORKS = {
    "resnet_18": _Entry("resnet", _IMAGE, "ResNet-18"),
    "resnet_50": _Entry("resnet", _IMAGE, "ResNet-50 v1.5"),
    "wide_resnet_50": _Entry("resnet", _IMAGE, "Wide ResNet-50-2"),
    "resnext_50": _Entry("resnet", _IMAGE, "ResNeXt-50 32x4d"),
    "mobilenet_v2": _Entry("mobilenet", _IMAGE, "MobileNetV2"),
    "mobilenet_v3": _Entry("mobilenet", _IMAGE, "MobileNetV3-Large"),
    "inception_v3": _Entry(
        "inception", (3, 299, 299), "Inception v3, no auxiliary classifier", (299,), _FEW
    ),
    "densenet_121": _Entry("densenet", _IMAGE, "DenseNet-121", batch_sizes=_FEW),
    "vgg_16": _Entry("vgg", _IMAGE, "VGG-16, no batch norm"),
    "resnet3d_18": _Entry(
        "resnet", (3, 112, 112, 16), "ResNet-18 with 3-D convolutions", (112, 128, 144), _FEW
    ),
    "dcgan": _Entry(
        "dcgan", (3, 64, 64), "DCGAN's generator; the shape is its output's", (64, 80, 96)
    ),
    "bert_tiny": _Entry("bert", (128,), "BERT, 6 layers of 512", _TOKENS, _FEW),
    "bert_medium": _Entry("bert", (128,), "BERT, 12 layers of 1024", _TOKENS, _FEW),
    "bert_base": _Entry("bert", (128,), "BERT, 12 layers of 768", _TOKENS, _FEW),
    "bert_large": _Entry("bert", (128,), "BERT, 24 layers of 1024", _TOKENS, _FEW),
}
NAMES = tuple(_NETWORKS)


def is_file_name(text: str) -> bool:
    """Whether a user's word for a network means an ONNX file rather than a built-in one."""
    path = Path(text)
    return bool(path.suffix) or path.name != text or path.is_file()


def resolve(name: str) -> list[str]:
    """The networks that a user's word stands for: one, or with `all` every one."""
    word = name.lower().replace("-", "_")
    if word == "all":
        return list(NAMES)
    if word == "bert":
        return ["bert_base"]
    if word in _NETWORKS:
        return [word]
    close = difflib.get_close_matches(word, NAMES, n=1)
    guess = f"did you mean {close[0]}? " if close else ""
    raise TensetError(f"no built-in network is called {name!r}; {guess}'tenset networks' lists all")


def summary(name: str) -> str:
    return _NETWORKS[_one(name)].summary


def default_shape(name: str, batch_size: int = 1) -> tuple[int, ...]:
    """The shape by which TenSet names the network: its input's, but for dcgan its output's."""
    return (batch_size, *_NETWORKS[_one(name)].sample_shape)


def dataset_shapes(name: str, batch_sizes: Sequence[int] | None = None) -> list[tuple[int, ...]]:
    """The shapes at which TenSet's dataset has the network."""
    entry = _NETWORKS[_one(name)]
    usual = next(size for size in entry.sample_shape if size in entry.sizes)
    return [
        (batch, *(size if each == usual else each for each in entry.sample_shape))
        for batch in batch_sizes or entry.batch_sizes
        for size in entry.sizes
    ]


def build(
    name: str, batch_size: int = 1, input_shape: tuple[int, ...] | None = None, seed: int = 0
) -> "onnx.ModelProto":
    """`input_shape` includes the batch, and takes the place of `default_shape`."""
    from tenset.frontend.zoo.builder import Builder, ShapeError

    name = _one(name)
    usual = default_shape(name, batch_size)
    shape = usual if input_shape is None else tuple(input_shape)
    builder = Builder(name, seed)
    family = importlib.import_module(f"{__name__}.{_NETWORKS[name].family}")
    try:
        _check_shape(shape, usual)
        getattr(family, name)(builder, shape)
    except ShapeError as error:
        raise TensetError(
            f"{name} cannot have the shape {_spelt(shape)}: {error}; "
            f"its usual shape is {_spelt(default_shape(name))}"
        ) from None
    return builder.model


def _one(name: str) -> str:
    first, *others = resolve(name)
    if others:
        raise TensetError(f"{name!r} stands for several networks; name one, such as resnet_50")
    return first


def _spelt(shape: tuple[int, ...]) -> str:
    return ",".join(map(str, shape))


def _check_shape(shape: tuple[int, ...], usual: tuple[int, ...]) -> None:
    from tenset.frontend.zoo.builder import ShapeError

    if len(shape) != len(usual):
        raise ShapeError(f"it needs {len(usual)} sizes, the batch first")
    if min(shape) < 1:
        raise ShapeError("every size must be at least 1")
    if usual[0] not in (1, shape[0]):
        raise ShapeError(f"the first size is the batch, and --batch-size is {usual[0]}")
    if len(shape) > 2 and shape[1] != usual[1]:
        raise ShapeError(f"the second size is the channels, and must be {usual[1]}")
