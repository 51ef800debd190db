"""An operator that is made of standard ones is translated by their translators."""

from dataclasses import replace
from typing import Any

from onnx import helper

from tenset.frontend.tensor import Tensor
from tenset.frontend.translate.site import Site, Translator

_OPSET = 23


def translator_of(operator: str) -> Translator:
    from tenset.frontend.translate import TRANSLATORS  # which needs this module first

    return TRANSLATORS[operator]


def standard_results(
    site: Site, operator: str, *inputs: Tensor | None, opset: int = _OPSET, **attributes: Any
) -> list[Tensor]:
    """Of a standard node in the site's place. An attribute of None is left out."""
    names = ["input" if x else "" for x in inputs]
    node = helper.make_node(operator, names, site.node.output[:1], **attributes)
    result = translator_of(operator)(replace(site, node=node, opset=opset, inputs=list(inputs)))
    return [result] if isinstance(result, Tensor) else [x for x in result if isinstance(x, Tensor)]


def standard(site: Site, operator: str, *inputs: Tensor | None, **attributes: Any) -> Tensor:
    return standard_results(site, operator, *inputs, **attributes)[0]


def attributes_of(site: Site, *names: str) -> dict[str, Any]:
    return {name: site.attribute(name, None) for name in names}
