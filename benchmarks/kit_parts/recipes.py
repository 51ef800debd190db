"""Say how each of a library's weights follows from the seeded values, in far fewer bytes than it
has. portable/weights.py follows these recipes.

The importer may slice, join or pad weights. To learn where it puts each element, it is run on a
model in which each weight's bits are its position.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from tenset.backend.compiled import CompiledKernel
from tenset.backend.executable import Executable
from tenset.errors import TensetError
from tenset.frontend.importer import import_network
from tenset.frontend.network import Network
from tenset.program.evaluate import tabulate
from tenset.program.graph import Stage
from tenset.program.operators.winograd import transform_weights

from .portable.accuracy import relative_error
from .portable.weights import Arrays, library_weights, tensor_of

_LEAST_SEEDED = 1024  # elements; smaller tensors are stored
_FIRST_MARK = 0x30000000  # the bits of a small float, after which come 10^8s of ordinary ones
_EPSILON = 1e-5  # that a batch norm adds to the variance
_TRANSFORM_ERROR = 1e-6  # BLAS adds in another order


def seeded_tensors(model: onnx.ModelProto) -> list[dict]:
    """The matrices and filters, each with its range, and its place among the values of all."""
    seeded, start = [], 0
    for tensor in model.graph.initializer:
        size = math.prod(tensor.dims)
        is_large = len(tensor.dims) > 1 and size >= _LEAST_SEEDED
        if is_large and tensor.data_type == onnx.TensorProto.FLOAT:
            values = onnx.numpy_helper.to_array(tensor)
            bounds = {"low": float(values.min()), "high": float(values.max())}
            seeded.append({"name": tensor.name, "shape": [*tensor.dims], "start": start} | bounds)
            start += size
    return seeded


def neutralize_folded_scales(model: onnx.ModelProto) -> None:
    """A batch norm's scale goes into the convolution before it, whose weights would then have to be
    stored. With a scale of 1 they are not, and the kernels are the same."""
    by_name = {tensor.name: tensor for tensor in model.graph.initializer}
    convolved = {node.output[0] for node in model.graph.node if node.op_type.startswith("Conv")}
    for node in model.graph.node:
        if node.op_type == "BatchNormalization" and node.input[0] in convolved:
            for name, value in ((node.input[1], 1), (node.input[4], 1 - _EPSILON)):
                by_name[name].raw_data = np.full(by_name[name].dims, value, np.float32).tobytes()


def with_values(
    skeleton: onnx.ModelProto, seeded: Sequence[dict], values: np.ndarray
) -> onnx.ModelProto:
    (model := onnx.ModelProto()).CopyFrom(skeleton)
    by_name = {tensor.name: tensor for tensor in model.graph.initializer}
    for each in seeded:
        tensor = by_name[each["name"]]
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        tensor.raw_data = tensor_of(each, values).tobytes()
    return model


class Recipes:
    """For the libraries of one network."""

    def __init__(
        self, skeleton: onnx.ModelProto, seeded: Sequence[dict], values: np.ndarray, arrays: Arrays
    ) -> None:
        self._values, self._arrays = values, arrays
        marks = np.arange(_FIRST_MARK, _FIRST_MARK + len(values), dtype=np.int32)
        marked = with_values(skeleton, seeded, marks.view(np.float32))
        self._marked_model, self._marked = marked, {}

    def of(
        self, network: Network, kernels: Mapping[str, CompiledKernel], executable: Executable
    ) -> list[dict]:
        """By rising offset. `kernels` are by the digest of their task."""
        found: dict[int, dict] = {}
        preparations: dict[tuple[str, int], dict] = {}
        for node, call in zip(network.nodes, executable.calls, strict=True):
            for position, place in enumerate(call.places):
                if place.area != "weights" or place.at in found:
                    continue
                if (use := (node.graph.digest, position)) not in preparations:
                    kernel, stage = kernels[node.graph.digest], node.graph.inputs[position]
                    preparations[use] = preparation(kernel, position, stage, self._arrays)
                name = node.buffers[position]
                source = self.source(network, name)
                found[place.at] = {"offset": place.at} | source | preparations[use]
        recipes = [found[offset] for offset in sorted(found)]
        self._check(recipes, executable)
        return recipes

    def _marked_like(self, network: Network) -> Mapping[str, np.ndarray]:
        if network.joins not in self._marked:
            forms = {"joins": network.joins, "merges_siblings": network.merges_siblings}
            marked = import_network(self._marked_model, "the marked network", **forms)
            self._marked[network.joins] = marked.constants
        return self._marked[network.joins]

    def source(self, network: Network, name: str) -> dict:
        """What is no rearrangement of seeded values and zeros, such as a sum, is stored."""
        constant = network.constants[name].reshape(-1)
        marked = self._marked_like(network).get(name, np.zeros(0))
        if marked.dtype == np.float32 and marked.size == constant.size:
            is_set = (marks := marked.reshape(-1).view(np.int32)) != 0
            places = (marks if is_set.all() else marks[is_set]) - _FIRST_MARK
            if (
                places.size
                and 0 <= (start := int(places.min())) <= places.max() < len(self._values)
                and np.array_equal(self._values[places], constant[is_set])
                and not constant[~is_set].any()
            ):
                source = {"start": start, "stop": int(places.max()) + 1}
                if (np.diff(places) != 1).any():
                    source["order"] = self._arrays.put_order(places - start)
                if not is_set.all():
                    source["mask"] = self._arrays.put(is_set)
                return source
        return {"stored": self._arrays.put(constant)}

    def _check(self, recipes: Sequence[dict], executable: Executable) -> None:
        made = library_weights(recipes, self._values, self._arrays)
        for recipe, (offset, ours), (at, theirs) in zip(
            recipes, made, executable.weights, strict=True
        ):
            is_same = (
                relative_error([ours], [theirs.ravel()]) <= _TRANSFORM_ERROR
                if "transform" in recipe
                else np.array_equal(ours, theirs.ravel())
            )
            if not is_same or (offset, ours.dtype) != (at, theirs.dtype):
                raise TensetError(
                    f"the kit cannot make the weight at byte {at:,} of a library; "
                    "recipes.py must learn how its kernel prepares it"
                )


def preparation(kernel: CompiledKernel, position: int, original: Stage, arrays: Arrays) -> dict:
    """The steps of `kernel.prepare`: Winograd's transform, and then a packing."""
    stage, steps = kernel.graph.inputs[position], {}
    if stage.recipe.startswith("winograd"):
        tile, *axes = map(int, stage.recipe.split()[1:])
        window = original.shape[axes[0]]
        identity = np.eye(window**2, dtype=np.float32).reshape(window, window, -1, 1)
        matrix = arrays.put(transform_weights(f"winograd {tile} 0 1 2 3", identity))
        steps["transform"] = {"shape": original.shape, "axes": axes, "matrix": matrix}
    if packing := kernel.packings[position]:
        places = np.arange(stage.size, dtype=np.int32).reshape(stage.shape)
        packed = tabulate(packing.load, packing.axes, {packing.load.tensor: places})
        extents = [axis.extent for axis in packing.axes]
        steps["packing"] = arrays.put_order(np.broadcast_to(packed, extents).ravel())
    return steps
