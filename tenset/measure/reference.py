"""ONNX Runtime, the reference for our answers and the peer for our speed, and inputs to try."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tenset.errors import TensetError
from tenset.frontend.onnx_runtime import open_session
from tenset.measure.tolerance import TOLERANCES
from tenset.program.dtype import BOOL, FLOAT32, INT32, INT64, DType
from tenset.runtime.cores import runnable_threads
from tenset.runtime.ports import Port, bind, conform

if TYPE_CHECKING:
    import onnx

TOLERANCE = TOLERANCES[FLOAT32].network
_SHARE_OF_ONES = 0.8
_MOST_EXAMPLES = 10  # to tune for and check on

T = TypeVar("T")
ExampleInput = Path | Mapping[str, Any] | None  # a key is a name, or by position "arr_0" and so on


class CannotLoad(TensetError):
    """ONNX Runtime refuses the model, which may be valid all the same."""


class Reference:
    """Takes the inputs, in the file's order or by name, and returns a list of the outputs."""

    def __init__(self, model: "Path | onnx.ModelProto", threads: int, source: str) -> None:
        self._source = source
        with as_one_line(f"{source}: ONNX Runtime cannot load it", CannotLoad):
            self._session = open_session(model, runnable_threads(threads))
        self.input_names: list[str] = [port.name for port in self._session.get_inputs()]
        self.output_names: list[str] = [port.name for port in self._session.get_outputs()]

    def __call__(self, inputs: Sequence[np.ndarray] | Mapping[str, np.ndarray]) -> list[np.ndarray]:
        with as_one_line(f"{self._source}: ONNX Runtime cannot run it"):
            if not isinstance(inputs, Mapping):
                inputs = dict(zip(self.input_names, inputs, strict=True))
            return self._session.run(self.output_names, inputs)


def open_reference(model: "Path | onnx.ModelProto", threads: int, source: str) -> Reference:
    """`source` is what error messages call the model."""
    return Reference(model, threads, source)


@contextmanager
def as_one_line(what: str, kind: type[TensetError] = TensetError) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        cause = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
        raise kind(f"{what}: {cause}") from error


def example_inputs(
    ports: Sequence[Port],
    given: ExampleInput,
    seed: int,
    limits: Mapping[str, int] = MappingProxyType({}),
) -> list[np.ndarray]:
    """The arrays that a user gave, by name or in an .npz or .npy file, or else random ones.

    A random integer input is below its entry in `limits`. Without one, an int32 or an int64 is
    taken for a mask, and any other, such as pixels, has its type's whole range.
    """
    if given is not None:
        return given_inputs(ports, given)
    generator = np.random.default_rng(seed)
    return [random_input(port, generator, limits.get(port.name)) for port in ports]


def random_input(port: Port, generator: np.random.Generator, limit: int | None) -> np.ndarray:
    dtype = DType(port.dtype)
    if dtype.is_float:
        return dtype.to_storage(generator.standard_normal(port.shape, dtype.arithmetic.storage))
    if limit and dtype.is_integer:
        limit = min(limit, int(dtype.range[1]) + 1)
        return np.asarray(generator.integers(0, limit, port.shape), port.dtype)
    if dtype not in (INT32, INT64, BOOL):
        return any_integers(dtype, port.shape, generator)
    mask = np.asarray(generator.random(port.shape) < _SHARE_OF_ONES, port.dtype)
    np.atleast_1d(mask)[..., :1] = 1  # attention over nothing is ill-conditioned
    return mask


def any_integers(dtype: DType, shape: Sequence[int], generator: np.random.Generator) -> np.ndarray:
    low, high = map(int, dtype.range)
    return np.asarray(generator.integers(low, high, shape, dtype.storage, endpoint=True))


def example_files(path: Path) -> list[Path]:
    """The file itself, or those of a folder in the order of their names."""
    if not path.is_dir():
        return [path]
    named = (each for each in path.iterdir() if each.suffix.lower() in (".npz", ".npy"))
    if not (files := sorted(each for each in named if not each.name.startswith("."))):
        raise TensetError(
            f"{path}: has no .npz or .npy file; write each example, as the model takes it, "
            "with numpy.savez(path, NAME=array)"
        )
    return files


def spread(items: Sequence[T], most: int) -> list[T]:
    """Evenly, from the first to the last."""
    positions = np.linspace(0, len(items) - 1, min(most, len(items)))
    return [items[round(at)] for at in positions]


def few_examples(given: Sequence[Path | Mapping[str, Any]]) -> list[Path | Mapping[str, Any]]:
    """The first, and others from the smallest to the largest."""

    def size(example: Path | Mapping[str, Any]) -> int:
        if isinstance(example, Path):
            return example.stat().st_size
        return sum(getattr(array, "nbytes", 0) for array in example.values())

    if len(given) <= _MOST_EXAMPLES:
        return list(given)
    return [given[0], *spread(sorted(given[1:], key=size), _MOST_EXAMPLES - 1)]


def _read_arrays(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            stored = np.load(file, allow_pickle=False)
            return {"arr_0": stored} if isinstance(stored, np.ndarray) else dict(stored)
    except OSError as error:
        raise TensetError(f"{path}: cannot be read ({error.strerror}); check the path") from error
    except Exception as error:  # zipfile, zlib and NumPy each raise several kinds
        raise TensetError(
            f"{path}: is not a file of plain arrays; write it with numpy.savez(path, NAME=array)"
        ) from error


def source_of(given: Path | Mapping[str, Any]) -> str:
    return "example_input" if isinstance(given, Mapping) else str(given)


def given_inputs(
    ports: Sequence[Port],
    given: Path | Mapping[str, Any],
    fixed: Mapping[str, Any] = MappingProxyType({}),
) -> list[np.ndarray]:
    """An example may also hold the inputs that are `fixed`, with those values."""
    named = dict(given) if isinstance(given, Mapping) else _read_arrays(given)
    source = source_of(given)
    for name in [name for name in fixed if name in named]:
        value, own = np.asarray(fixed[name]).item(), np.asarray(named.pop(name))
        if not (
            own.size == 1
            and own.dtype.kind in "biuf"
            and np.isclose(own, value, 1e-3 * (own.dtype.kind == "f"), 0)
        ):
            raise TensetError(
                f"{source}: input {name!r} is not {value}, at which --input-value fixes it; "
                "change one of them"
            )
    positional: list[Any] = []
    names = {port.name for port in ports}
    while (key := f"arr_{len(positional)}") in named and key not in names:  # savez's own names
        positional.append(named.pop(key))
    try:
        arrays = bind(ports, positional, named)
        return [conform(port, _cast(x, port.dtype)) for port, x in zip(ports, arrays, strict=True)]
    except TensetError as error:
        raise TensetError(f"{source}: {error}") from error


def _cast(value: Any, dtype_name: str) -> Any:
    """NumPy's defaults are 64 bits wide, so convert wherever that keeps the values."""
    try:
        array, dtype = np.asarray(value), DType(dtype_name)
    except (TypeError, ValueError):
        return value  # for `conform` to refuse
    if dtype is DType.BFLOAT16 and array.dtype.str in ("<u2", "|V2"):  # savez forgets ml_dtypes
        return array.view(dtype.storage)
    if array.dtype.kind == "f" and dtype.is_float:
        return dtype.to_storage(array)
    if array.dtype.kind in "biu":
        converted = dtype.to_storage(array)
        return converted if np.array_equal(dtype.from_storage(converted), array) else array
    return array


def relative_error(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The worst output's largest difference over its reference's largest value.

    Never NaN. It is infinite where shapes differ, or only one side has a NaN or an infinity.
    Where the reference is bfloat16, as `onnx` has that type, the actual array holds such bits.
    """
    if len(actual) != len(expected):
        return math.inf
    return max(map(_error_of_output, actual, expected), default=0.0)


def _error_of_output(actual: np.ndarray, expected: np.ndarray) -> float:
    if np.shape(actual) != np.shape(expected):
        return math.inf
    actual, expected = np.ravel(actual), np.ravel(expected)
    if expected.dtype.name == DType.BFLOAT16:
        actual = actual.view(expected.dtype)
    if actual.dtype == expected.dtype and expected.dtype.kind in "iu":
        return _error_of_integers(actual, expected)
    ours, theirs = (np.asarray(side, np.float64) for side in (actual, expected))
    finite = np.isfinite(ours) & np.isfinite(theirs)
    if not finite.all():
        if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
            return math.inf
        ours, theirs = ours[finite], theirs[finite]
    # Beside a reference of all zeros, only the difference itself has a meaning.
    return float(np.abs(ours - theirs).max(initial=0) / (np.abs(theirs).max(initial=0) or 1))


def _error_of_integers(actual: np.ndarray, expected: np.ndarray) -> float:
    """Subtracts before it converts, as float64 lacks the low bits of a large integer.

    Pixels that are rounded from floats must be off by 1 here and there, the more often the less
    precise the floats. So where 8 or 16 bits differ by no more than that, the mean counts.
    """
    gaps = (np.maximum(actual, expected) - np.minimum(actual, expected)).view(f"u{actual.itemsize}")
    gap = float(gaps.max(initial=0))
    if gap == 1 and actual.itemsize < 4:
        gap = float(gaps.mean())
    return gap / (float(np.abs(expected, dtype=np.float64).max(initial=0)) or 1)
