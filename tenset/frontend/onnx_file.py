"""Read an ONNX file, with the weights that it keeps in other files."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from tenset.errors import TensetError
from tenset.frontend.stored_tensors import parse_model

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
        model = parse_model(path)
    except OSError as error:
        raise TensetError(
            f"{error.filename or path}: cannot be read ({error.strerror}); name an ONNX file"
        ) from error
    except DecodeError as error:
        raise damaged from error
    except ValueError as error:
        raise TensetError(
            f"{path}: its external data cannot be read ({error}); "
            "put a whole copy of the data file beside the model"
        ) from error
    graph = model.graph
    names = [value.name for value in (*graph.input, *graph.output)]
    names += [node.op_type for node in graph.node]
    # Protobuf gives bytes for text that is not UTF-8.
    if not graph.output or not model.opset_import or not all(isinstance(n, str) for n in names):
        raise damaged
    return model
