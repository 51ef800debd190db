"""An ONNX tensor's values, wherever its file keeps them: inside, sparse, or in another file.

A large model's weights stay on disk, and are mapped. Their tensors name the place as external data
does, with a `basepath` that only this module sets.
"""

import functools
import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from tenset.frontend.ports import dtype_name
from tenset.frontend.tensor import MAX_ELEMENTS
from tenset.program.dtype import DType
from tenset.system.memory import forget_file_pages

LARGE_BYTES = 256 << 20  # of a model's weights
_SMALL_BYTES = 16 << 20  # of a file that is simply read
_MAPPED_BYTES = 64 << 10  # of one tensor
_PACKED = ("int4", "uint4", "int2", "uint2")  # several in a byte of a file, and one in an array's
_SIZED = 2  # protobuf's wire type of bytes and messages


def array_of(tensor: TensorProto | SparseTensorProto) -> np.ndarray:
    """Raises ValueError, TypeError or LookupError for a damaged one."""
    if isinstance(tensor, SparseTensorProto):
        return _dense(tensor)
    if tensor.data_location != tensor.EXTERNAL:
        return numpy_helper.to_array(tensor)
    if "basepath" not in (entries := _entries(tensor)):
        raise ValueError("its external data is not loaded")
    file = _path(entries["basepath"])
    start, dtype = int(entries["offset"]), helper.tensor_dtype_to_np_dtype(tensor.data_type)
    data = memoryview(_mapping(file, state_of(file)))[start : start + int(entries["length"])]
    if dtype.name not in _PACKED:
        return np.frombuffer(data, dtype).reshape(tensor.dims)
    inline = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=bytes(data))
    forget_file_pages(np.frombuffer(data, np.uint8))
    return numpy_helper.to_array(inline)


def _dense(tensor: SparseTensorProto) -> np.ndarray:
    values, places = array_of(tensor.values), array_of(tensor.indices)
    if math.prod(tensor.dims) > MAX_ELEMENTS or places.min(initial=0) < 0:
        raise ValueError("its shape or an index is out of range")
    dense = np.zeros(tensor.dims, values.dtype)
    if places.ndim == 1:
        dense.reshape(-1)[places] = values
    else:
        dense[tuple(places.T)] = values
    return dense


def state_of(file: Path) -> tuple[int, ...]:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


@functools.lru_cache(maxsize=8)
def _mapping(file: Path, state: tuple[int, ...]) -> mmap.mmap:
    """One for all of a file's tensors, as each mapping holds a descriptor."""
    with file.open("rb") as opened:
        return mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _leave_in(tensor: TensorProto, file: Path, start: int, length: int) -> None:
    del tensor.external_data[:]
    tensor.data_location = tensor.EXTERNAL
    name = os.fsencode(file).decode("latin-1")  # protobuf takes only text, and a path is bytes
    for key, value in (("basepath", name), ("offset", start), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def _path(name: str) -> Path:
    return Path(os.fsdecode(name.encode("latin-1")))


def mapped_files(model: onnx.ModelProto) -> set[Path]:
    names = {_entries(tensor).get("basepath") for tensor in model.graph.initializer}
    return {_path(name) for name in names if name}


def data_files(path: Path) -> list[Path]:
    """Those that hold a model's external data. None for a model that `parse_model` refuses."""
    try:
        tensors = [x for x in _tensors_in(parse_nodes(path)) if x.data_location == x.EXTERNAL]
        for tensor in tensors:
            _locate(tensor, path)
    except (DecodeError, ValueError):
        return []
    return sorted({path.parent / os.fsdecode(_entries(x)["location"]) for x in tensors})


def parse_nodes(path: Path) -> onnx.ModelProto:
    """Quickly, as its weights may be missing. Raises DecodeError for a damaged file."""
    if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
        raise DecodeError
    return _without_weights(path, {}) if path.stat().st_size > _SMALL_BYTES else _whole(path)


def _whole(path: Path) -> onnx.ModelProto:
    model = onnx.ModelProto()
    with path.open("rb") as file:
        if path.stat().st_size <= _SMALL_BYTES:
            model.ParseFromString(file.read())
        else:  # a copy of its bytes would take as long as the parse
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                model.ParseFromString(memoryview(data))
    return model


def parse_model(path: Path) -> onnx.ModelProto:
    """With its external data. Raises DecodeError for a damaged file, ValueError for such data."""
    inside: dict[int, tuple[int, int]] = {}
    model = _whole(path) if path.stat().st_size <= LARGE_BYTES else _without_weights(path, inside)
    spans = [
        (tensor, *_locate(tensor, path))
        for tensor in _tensors_in(model)
        if tensor.data_location == tensor.EXTERNAL
    ]
    spans += [(model.graph.initializer[n], path.resolve(), *span) for n, span in inside.items()]
    is_large = sum(span[-1] for span in spans) + path.stat().st_size * (not inside) > LARGE_BYTES
    weights = {tensor.name for tensor in model.graph.initializer}
    for tensor, file, start, length in spans:
        is_mappable = tensor.name in weights and dtype_name(tensor.data_type) in (*DType, *_PACKED)
        if is_large and is_mappable and length >= _MAPPED_BYTES:
            _leave_in(tensor, file, start, length)
            continue
        with file.open("rb") as opened:
            opened.seek(start)
            tensor.raw_data = opened.read(length)
        tensor.data_location = tensor.DEFAULT
        del tensor.external_data[:]
    return model


def _tensors_in(model: onnx.ModelProto) -> Iterator[TensorProto]:
    """Those of attributes, subgraphs, functions and sparse tensors too."""
    stack: list[Message] = [model]
    while stack:
        if isinstance(message := stack.pop(), TensorProto):
            yield message
            continue
        for field, value in message.ListFields():
            if field.message_type:
                stack += [value] if isinstance(value, Message) else value


def _locate(tensor: TensorProto, model: Path) -> tuple[Path, int, int]:
    """The file, the start and the length. A model must not be able to read just any file.

    In Hugging Face's cache, the model and its data are links into one other folder.
    """
    entries = _entries(tensor)
    location = os.fsdecode(entries.get("location", ""))
    file = Path(os.path.realpath(model.parent / location))
    is_beside = file.parent == model.resolve().parent and ".." not in Path(location).parts
    if Path(location).is_absolute() or not (
        is_beside or file.is_relative_to(model.parent.resolve())
    ):
        raise ValueError(f"{location!r} leads out of the model's folder")
    if not file.is_file():
        raise ValueError(f"{location!r} is missing, or is no file")
    size, start = file.stat().st_size, int(entries.get("offset") or 0)
    length = int(entries.get("length") or size - start)
    if not 0 <= start <= start + length <= size:
        raise ValueError(f"{location!r} is cut short")
    return file, start, length


def _without_weights(path: Path, spans: dict[int, tuple[int, int]]) -> onnx.ModelProto:
    """Fills `spans` with each initializer's place in the file, by its number.

    Protobuf would hold the file's bytes and its own copy of them. A message is the merger of its
    fields, though, so the others can be parsed one by one.
    """
    data, model = _mapping(path, state_of(path)), onnx.ModelProto()

    def inner(message: Message, name: str, start: int, end: int) -> Iterator[tuple[int, int]]:
        """Yields the span of each such field, and merges the rest."""
        wanted = message.DESCRIPTOR.fields_by_name[name].number << 3 | _SIZED
        while start < end:
            key, content, after = _field(data, start, end)
            if key == wanted:
                yield content, after
            else:
                message.MergeFromString(data[start:after])
            start = after

    for graph in inner(model, "graph", 0, len(data)):
        for span in inner(model.graph, "initializer", *graph):
            for start, end in inner(model.graph.initializer.add(), "raw_data", *span):
                spans[len(model.graph.initializer) - 1] = start, end - start
    data.madvise(mmap.MADV_DONTNEED)
    return model


def _field(data: mmap.mmap, at: int, end: int) -> tuple[int, int, int]:
    """The key of the field at `at`, where its content starts, and where it ends."""

    def number() -> int:
        nonlocal at
        value = 0
        for count, byte in enumerate(data[at : min(at + 10, end)]):
            value |= (byte & 127) << 7 * count
            if byte < 128:
                at += count + 1
                return value
        raise DecodeError

    key = number()
    length = {1: 8, 5: 4}.get(key & 7) or number() * (key & 7 == _SIZED)
    if at + length > end:
        raise DecodeError
    return key, at, at + length
