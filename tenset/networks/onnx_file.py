"""Read an ONNX file, with the weights that it keeps in other files."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from tenset.errors import TensetError

_LFS_POINTER = b"version https://git-lfs"


def read_model(path: Path) -> onnx.ModelProto:
    try:
        with path.open("rb") as file:
            if file.peek(len(_LFS_POINTER)).startswith(_LFS_POINTER):
                raise TensetError(f"{path}: is a Git LFS pointer, not the model; "
                                  "run `git lfs pull`")
            model = onnx.load_model_from_string(file.read())
    except OSError as error:
        raise TensetError(
            f"{path}: cannot be read ({error.strerror}); name an ONNX file") from error
    except DecodeError as error:
        raise TensetError(f"{path}: is not an ONNX model, or is cut short; "
                          "export or download it again") from error
    if not model.graph.output or not model.opset_import:
        raise TensetError(f"{path}: is not an ONNX model, or is cut short (it has no outputs or no "
                          "opset); export or download it again")
    try:
        onnx.load_external_data_for_model(model, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise TensetError(f"{path}: its external data cannot be read ({cause}); "
                          "put a whole copy of the data file beside the model") from error
    return model
