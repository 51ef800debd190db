"""The quantized file. A note in it says that tenset wrote it, of what, and what that cost."""

import hashlib
import json
import math
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import onnx

from tenset.errors import TensetError
from tenset.frontend.onnx_file import read_model
from tenset.frontend.stored_tensors import array_of
from tenset.records.quantization import Quantization, quantization_from_json
from tenset.records.task_file import DAMAGE
from tenset.system.files import check_writable, replacing

_KEY = "tenset.quantization"
_MOST_INNER_BYTES = 1 << 30  # of the weights in one file; protobuf's limit is twice that
_LEAST_MOVED = 256  # elements; smaller tensors may be shapes, which tools must see
_PAGE_BYTES = 4096


class Note(NamedTuple):
    float_digest: str
    examples_digest: str
    quantization: Quantization


def digest_of(model: onnx.ModelProto) -> str:
    """Of the main graph, wherever its weights are kept."""
    digest, graph = hashlib.sha256(), model.graph
    for part in (*graph.input, *graph.output, *graph.node, *graph.sparse_initializer):
        digest.update(part.SerializeToString(deterministic=True))
    for tensor in graph.initializer:
        digest.update(repr((tensor.name, tensor.data_type, [*tensor.dims])).encode())
        digest.update(b"".join(tensor.string_data) or array_of(tensor).tobytes())
    return digest.hexdigest()


def note_in(path: Path) -> Note | None:
    """None unless tenset wrote the file, and nobody has changed its graph since."""
    with suppress(TensetError, AttributeError, *DAMAGE):
        if path.is_file():
            model = read_model(path)
            note = json.loads({each.key: each.value for each in model.metadata_props}[_KEY])
            if note["digest"] == digest_of(model):
                found = quantization_from_json(note["quantization"])
                return Note(note["float_digest"], note["examples_digest"], found)
    return None


def check_ours(path: Path) -> None:
    """Fails unless `path` is free, or has a file of ours."""
    if (path.exists() or path.is_symlink()) and not note_in(path):
        raise _foreign(path)
    check_writable(path)


def _foreign(path: Path) -> TensetError:
    return TensetError(
        f"{path}: exists, and is not as tenset wrote it, so the quantized model cannot go there; "
        "move it away, or give an --output in another folder"
    )


def save(model: onnx.ModelProto, path: Path, note: Note) -> None:
    """A model that is too large for one file gets a second, and loses its weights to it."""
    fields = note._asdict() | {"quantization": asdict(note.quantization)}
    text = json.dumps({"digest": digest_of(model), **fields})
    others = {each.key: each.value for each in model.metadata_props}
    onnx.helper.set_model_props(model, others | {_KEY: text})
    check_ours(path)  # again, as calibration takes a while
    data, needs_data = path.with_name(f"{path.name}.data"), is_too_large(model)
    had_data = data.name in _data_files(path)
    with replacing(path) as draft:
        if needs_data:
            if (data.exists() or data.is_symlink()) and not had_data:
                raise _foreign(data)
            with replacing(data) as data_draft:
                move_weights(model, data_draft, data.name)
        draft.write_bytes(model.SerializeToString())
    if had_data and not needs_data:
        data.unlink()


def _data_files(path: Path) -> set[str]:
    tensors = onnx.load(path, load_external_data=False).graph.initializer if path.exists() else ()
    return {each.value for x in tensors for each in x.external_data if each.key == "location"}


def is_too_large(model: onnx.ModelProto) -> bool:
    return sum(tensor.ByteSize() for tensor in model.graph.initializer) > _MOST_INNER_BYTES


def move_weights(model: onnx.ModelProto, file: Path, location: str) -> None:
    """Out of the main graph, which will look for them under the name `location`. Unlike ONNX's own
    writer, it takes weights that are mapped, and writes under a draft's name."""
    with file.open("wb") as data:
        for tensor in model.graph.initializer:
            is_outside = tensor.data_location == tensor.EXTERNAL
            if is_outside or (
                tensor.HasField("raw_data") and math.prod(tensor.dims) >= _LEAST_MOVED
            ):
                offset = data.seek(-data.tell() % _PAGE_BYTES, 1)
                length = data.write(tensor.raw_data or array_of(tensor).tobytes())
                tensor.ClearField("raw_data")
                del tensor.external_data[:]
                tensor.data_location = tensor.EXTERNAL
                for key, value in (("location", location), ("offset", offset), ("length", length)):
                    tensor.external_data.add(key=key, value=str(value))
