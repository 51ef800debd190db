"""A library behind the interface of ONNX Runtime's Python package."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any

import numpy as np

from .errors import DamagedError, TensetError
from .library import load
from .ports import Port

_PROVIDER, _GPU_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
_TYPE_NAMES = {"float32": "float", "float64": "double"}  # the others are NumPy's
HUGE_PAGES_KEY = "tenset.huge_pages"


class InvalidArgumentError(TensetError, ValueError):
    """ONNX Runtime raises ValueError where an input is missing."""


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 2**63 - 1  # where the file has none


@dataclass(slots=True, kw_only=True, eq=False)
class SessionOptions:
    """It has ONNX Runtime's usual settings. A session reads only `intra_op_num_threads`, which is 0
    for all cores, and the entry "tenset.huge_pages"."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: Any = None
    execution_mode: Any = None
    execution_order: Any = None
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"SessionOptions does not have configuration with key: {key}")
        return self._entries[key]


def threads_in(options: Any) -> int | None:
    """Of our options or ONNX Runtime's, or None."""
    if options is not None and not hasattr(options, "intra_op_num_threads"):
        raise InvalidArgumentError(
            f"a value of type {type(options).__name__} is no sess_options; "
            "pass a SessionOptions, or None"
        )
    return None if options is None else options.intra_op_num_threads or None


def _unmet(providers: Any, options: Any, ours: Sequence[str]) -> Iterator[str]:
    """A warning for each wish that the library does not meet."""
    given = [providers] if isinstance(providers, str) else providers or ()
    named: Iterator[tuple[Any, Any]] = zip(given, chain(options or (), repeat({})), strict=False)
    wanted = dict((each, own) if isinstance(each, str) else each for each, own in named)
    place = "GPU" if _GPU_PROVIDER in ours else "CPU"
    for name in (each for each in wanted if each not in ours):
        advice = "; for a GPU, make a library with 'tenset tune --target cuda'"
        yield f"there is no {name!r}; the network runs on the {place}" + advice * (
            name == _GPU_PROVIDER
        )
    if place == "GPU" and wanted and _GPU_PROVIDER not in wanted:
        yield "the library is for a GPU, and runs there whatever the providers"
    elif place == "GPU" and str(wanted.get(_GPU_PROVIDER, {}).get("device_id", 0)) != "0":
        yield "device_id is ignored; name the GPU in CUDA_VISIBLE_DEVICES"


class InferenceSession:
    """Call `run` from any number of threads."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        threads = threads_in(sess_options)
        self._options = SessionOptions() if sess_options is None else sess_options
        try:
            huge_pages = self._options.get_session_config_entry(HUGE_PAGES_KEY) == "1"
        except (AttributeError, RuntimeError):
            huge_pages = False
        self.library = load(path_or_bytes, threads, huge_pages=huge_pages)
        self._providers = [_GPU_PROVIDER] * self.library._manifest.is_for_gpu + [_PROVIDER]
        for text in _unmet(providers, provider_options, self._providers):
            warnings.warn(
                text, stacklevel=2 + (type(self).__init__ is not InferenceSession.__init__)
            )
        self._inputs = {port.name: port for port in self.library.inputs}
        self._scalars = {port.name for port in self.library.inputs if not port.shape}
        self._output_numbers = {port.name: at for at, port in enumerate(self.library.outputs)}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[np.ndarray]:
        """The outputs of those names, or all of them."""
        if run_options is not None and run_options.terminate:
            raise TensetError("the run was not started, since run_options.terminate is set")
        numbers, library = self._numbers_of(output_names) if output_names else (), self.library
        try:
            outputs = library._run(self._values_in(input_feed), None, library._threads())
        except DamagedError as error:
            raise self._explained(error) from None
        except TensetError as error:
            raise InvalidArgumentError(*error.args) from None
        return [outputs[at] for at in numbers] if numbers else outputs

    def get_inputs(self) -> list[NodeArg]:
        return [*map(self._node_arg, self.library.inputs)]

    def get_outputs(self) -> list[NodeArg]:
        return [*map(self._node_arg, self.library.outputs)]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return []

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: {} for name in self._providers}

    def get_session_options(self) -> Any:
        return self._options

    def get_modelmeta(self) -> ModelMetadata:
        stored = self.library._manifest.onnx
        known = {key: stored[key] for key in ModelMetadata.__annotations__ if key in stored}
        return ModelMetadata(dict(known.pop("custom_metadata_map", {})), **known)

    def _explained(self, error: DamagedError) -> TensetError:
        return error

    def _values_in(self, feed: Mapping[str, Any]) -> Sequence[Any]:
        """One for each input. The usual feed skips all that would slow a tiny network."""
        if type(feed) is dict and feed.keys() == self._inputs.keys() and not self._scalars:
            values = [*map(feed.get, self._inputs)]
            if {*map(type, values)} == {np.ndarray}:
                return values
        if not isinstance(feed, Mapping):
            raise TensetError("input_feed is not a dict; pass {'input': array, ...}")
        arrays = {name: self._as_array(name, value) for name, value in feed.items()}
        return self.library._bind([arrays], {})[0]

    def _numbers_of(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str):
            raise InvalidArgumentError(f"output_names is one string; pass [{names!r}]")
        try:
            return [self._output_numbers[name] for name in names]
        except KeyError as error:
            listed = ", ".join(map(repr, self._output_numbers))
            raise InvalidArgumentError(f"there is no output {error}; it has {listed}") from None

    def _as_array(self, name: str, value: Any) -> Any:
        """As in ONNX Runtime, a list takes its input's type, an array is never converted, and any
        one element is a scalar."""
        if isinstance(value, list) and name in self._inputs:
            try:
                value = np.array(value, self._inputs[name].storage)
            except (TypeError, ValueError, OverflowError) as error:
                raise InvalidArgumentError(
                    f"input {name!r} is a list that makes no {self._inputs[name].dtype} array "
                    f"({error}); pass an array"
                ) from None
        value = value.numpy() if type(value).__name__ == "OrtValue" else value
        is_scalar = name in self._scalars and isinstance(value, np.ndarray) and value.size == 1
        return value.reshape(()) if is_scalar else value

    def _node_arg(self, port: Port) -> NodeArg:
        """An open dimension has the file's name for it, or None."""
        labels = self.library._manifest.onnx.get("labels", {}).get(port.name, ())
        shape = list(port.shape)
        if len(labels) == len(shape):
            shape = [x if isinstance(x, int) else labels[at] or None for at, x in enumerate(shape)]
        return NodeArg(port.name, f"tensor({_TYPE_NAMES.get(port.dtype, port.dtype)})", shape)
