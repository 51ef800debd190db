"""Run ONNX Runtime's tools without their logging, and with their errors as ours."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from tenset.errors import TensetError
from tenset.measure.reference import as_one_line


@contextmanager
def quietly(failure: str) -> Iterator[None]:
    """`failure` starts the message of any error.

    The quantizers log each node, and set up the root logger unless it has a handler.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    root, handler = logging.getLogger(), logging.NullHandler()
    disabled = root.manager.disable
    root.addHandler(handler)
    logging.disable()
    try:
        yield
    except (TensetError, OSError, MemoryError):
        raise
    except Exception:
        with as_one_line(failure):
            raise
    finally:
        logging.disable(disabled)
        root.removeHandler(handler)
