"""A library as a wheel: a package of it, and of the Python in tenset/runtime/."""

import base64
import hashlib
import io
import keyword
import re
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tenset.backend.header import header_text
from tenset.backend.linker import DRIVER
from tenset.backend.old_glibc import OLDEST_GLIBC, needs_glibc
from tenset.errors import TensetError
from tenset.runtime.elf import read_elf
from tenset.system.files import renamed_in_errors, replacing, temporary_folder

SUFFIX = ".whl"
_NUMBER = r"(?:0|[1-9]\d*)"
_NAME = re.compile(
    rf"(?P<name>[A-Za-z](?:[\w.-]*?[^\W_])??)(?:-(?P<version>{_NUMBER}(?:\.{_NUMBER})+)(?:-py3-.*)?)?",
    re.ASCII,
)
_CHUNK_BYTES = 4 << 20
_MODULE = '''\
"""A network that tenset compiled. `InferenceSession()` runs it as ONNX Runtime would."""

from functools import partial
from pathlib import Path

from ._runtime import library as _library
from ._runtime import session as _session
from ._runtime.errors import TensetError
from ._runtime.session import SessionOptions

__all__ = ["LIBRARY", "InferenceSession", "SessionOptions", "TensetError", "load"]
__version__ = "{version}"

LIBRARY = Path(__file__).with_name("{module}.so")
load = partial(_library.load, LIBRARY)


class InferenceSession(_session.InferenceSession):
    def __init__(self, sess_options=None, providers=None, provider_options=None, **kwargs):
        super().__init__(LIBRARY, sess_options, providers, provider_options, **kwargs)
'''


class Package(NamedTuple):
    module: str
    version: str

    @property
    def library_name(self) -> str:
        return f"{self.module}.so"


def package_of(output: Path) -> Package:
    """From model.whl, or model-2.1.whl."""
    if not (found := _NAME.fullmatch(output.stem)):
        raise TensetError(
            f"{output}: cannot name a Python package; start with a letter and use letters, digits "
            "and _, as in model.whl or model-2.1.whl"
        )
    module = re.sub("[._-]+", "_", found["name"])
    if keyword.iskeyword(module) or module in {*sys.stdlib_module_names, "numpy", "tenset"}:
        raise TensetError(f"{output}: Python has another use for the name {module!r}; choose yours")
    return Package(module, found["version"] or "1.0.0")


def write_wheel(library: Path, output: Path) -> Path:
    """In `output`'s folder. pip takes only a name that has the version and the platform."""
    module, version = package = package_of(output)
    with library.open("rb") as file:
        architecture = read_elf(file).architecture
    system = "manylinux_{}_{}".format(*OLDEST_GLIBC) if needs_glibc(library) else "linux"
    tag, release = f"py3-none-{system}_{architecture}", f"{module.lower()}-{version}"
    info = f"{release}.dist-info"
    texts = {
        f"{module}/__init__.py": _MODULE.format(module=module, version=version),
        f"{module}/{module}.h": header_text(package.library_name),
        **{f"{module}/_runtime/{x.name}": x.read_text("utf-8") for x in DRIVER.parent.glob("*.py")},
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {module}\nVersion: {version}\n"
        "Summary: A neural network, compiled by tenset\n"
        "Requires-Python: >=3.10\nRequires-Dist: numpy>=1.23\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: tenset\nRoot-Is-Purelib: false\n"
        f"Tag: {tag}\n",
    }
    path = output.with_name(f"{release}-{tag}{SUFFIX}")
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as wheel, library.open("rb") as file:
        record = [_add(wheel, f"{module}/{package.library_name}", file)]
        record += [_add(wheel, name, io.BytesIO(texts[name].encode())) for name in sorted(texts)]
        _add(wheel, f"{info}/RECORD", io.BytesIO(f"{''.join(record)}{info}/RECORD,,\n".encode()))
    return path


@contextmanager
def library_in(output: Path) -> Iterator[Path]:
    """The file itself, or a temporary copy of the library in a wheel."""
    if output.suffix != SUFFIX:
        yield output
        return
    with temporary_folder(output) as folder:
        try:
            with zipfile.ZipFile(output) as wheel:
                (name,) = (name for name in wheel.namelist() if name.endswith(".so"))
                library = Path(wheel.extract(name, folder))
        except FileNotFoundError:
            raise TensetError(
                f"{output}: no such file; a wheel's whole name has its version and its platform"
            ) from None
        except (zipfile.BadZipFile, ValueError) as error:
            raise TensetError(
                f"{output}: is damaged, or is no wheel of tenset's; copy or export it again"
            ) from error
        with renamed_in_errors(str(library), str(output)):
            yield library


def _add(wheel: zipfile.ZipFile, name: str, source: BinaryIO) -> str:
    """Returns its line of RECORD. Weights hardly compress, so nothing is."""
    entry, digest = zipfile.ZipInfo(name), hashlib.sha256()
    entry.external_attr = (0o100755 if name.endswith(".so") else 0o100644) << 16
    entry.file_size = source.seek(0, io.SEEK_END)
    source.seek(0)
    with wheel.open(entry, "w") as target:
        while chunk := source.read(_CHUNK_BYTES):
            target.write(chunk)
            digest.update(chunk)
    text = base64.urlsafe_b64encode(digest.digest()).rstrip(b"=").decode()
    return f"{name},sha256={text},{entry.file_size}\n"
