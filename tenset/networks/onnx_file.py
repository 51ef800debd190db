"""Read an ONNX file, with the weights that it keeps in other files."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx.external_data_helper import load_external_data_for_tensor

from tenset.errors import TensetError

_LFS_POINTER = b"version https://git-lfs"


def read_model(path: Path) -> onnx.ModelProto:
    damaged = TensetError(
        f"{path}: is not an ONNX model, or is damaged or cut short; export or download it again"
    )
    try:
        if path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
            raise TensetError(
                f"{path}: is over 2 GB, which no ONNX file is; name the .onnx file, "
                "with its weights beside it as external data"
            )
        with path.open("rb") as file:
            if file.peek(len(_LFS_POINTER)).startswith(_LFS_POINTER):
                raise TensetError(
                    f"{path}: is a Git LFS pointer, not the model; run `git lfs pull`"
                )
            model = onnx.load_model_from_string(file.read())
    except OSError as error:
        raise TensetError(
            f"{path}: cannot be read ({error.strerror}); name an ONNX file"
        ) from error
    except DecodeError as error:
        raise damaged from error
    graph = model.graph
    names = [value.name for value in (*graph.input, *graph.output)]
    names += [node.op_type for node in graph.node]
    # Protobuf gives bytes for text that is not UTF-8.
    if not graph.output or not model.opset_import or not all(isinstance(n, str) for n in names):
        raise damaged
    try:
        _load_linked_weights(model, path)
        onnx.load_external_data_for_model(model, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise TensetError(
            f"{path}: its external data cannot be read ({cause}); "
            "put a whole copy of the data file beside the model"
        ) from error
    return model


def _load_linked_weights(model: onnx.ModelProto, path: Path) -> None:
    """In Hugging Face's cache, model and data are links into one folder. onnx follows no link."""
    folder = path.resolve().parent
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            if entry.key == "location" and (link := path.parent / entry.value).is_symlink():
                if link.resolve().parent == folder:
                    entry.value = link.resolve().name
                    load_external_data_for_tensor(tensor, str(folder))
                    tensor.data_location = tensor.DEFAULT
                break
