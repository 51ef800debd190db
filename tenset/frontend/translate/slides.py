"""How the window of a convolution or a pool moves over an image, whose channels are last."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tenset.frontend.builder import Builder
from tenset.frontend.facts import require_at_least
from tenset.frontend.tensor import Tensor
from tenset.frontend.translate.site import Site
from tenset.program.expression import Expression, Operand, apply, within
from tenset.program.graph import compute
from tenset.program.index import Index
from tenset.program.size import ceil_divide, greatest, is_at_most


class Slide(NamedTuple):
    """How a kernel moves along one spatial axis."""

    name: str
    size: int
    kernel: int
    stride: int
    dilation: int
    before: int = 0
    after: int = 0
    outputs: int = 0

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def reach(self) -> int:
        """The length of padded input that is read."""
        return (self.outputs - 1) * self.stride + self.span

    @property
    def room(self) -> int:
        """How far the window can move within the padding."""
        return self.before + self.size + self.after - self.span

    def tap(self, output: Index, tap: Index) -> Index:
        return output * self.stride + tap * self.dilation


def unplaced_slides(site: Site, kernel: Sequence[int]) -> list[Slide]:
    """The slides with their explicit padding, and no count of outputs yet."""
    rank = site[0].rank - 2
    if rank < 1 or len(kernel) != rank:
        raise ValueError(f"a {len(kernel)}-D kernel does not fit {list(site[0].shape)}")
    if rank > 3:
        raise NotImplementedError(f"a {rank}-D kernel is not supported")
    pads = site.attribute("pads", None) or [0] * 2 * rank
    steps = [site.attribute(name, None) or [1] * rank for name in ("strides", "dilations")]
    for size in (*kernel, *steps[0], *steps[1]):
        require_at_least(size, 1, "a kernel size, stride or dilation is below 1")
    return [
        Slide(*fields)
        for fields in zip(
            "dhw"[-rank:], site[0].shape[2:], kernel, *steps, pads[:rank], pads[rank:], strict=True
        )
    ]


def slides_of(site: Site, kernel: Sequence[int], outputs_of: Callable[[Slide], int]) -> list[Slide]:
    """`outputs_of` counts the outputs where the padding is explicit."""
    slides, mode = [], site.attribute("auto_pad", "NOTSET")
    for slide in unplaced_slides(site, kernel):
        if mode.startswith("SAME"):
            outputs = ceil_divide(slide.size, slide.stride)
            total = greatest(slide._replace(outputs=outputs).reach - slide.size, 0)
            before = (total + (mode == "SAME_LOWER")) // 2
            slide = slide._replace(before=before, after=total - before)
        else:
            outputs = outputs_of(slide)
        slides.append(slide._replace(outputs=outputs))
    return slides


def too_small(site: Site, kernel: Sequence[int]) -> str:
    return f"shape {list(site[0].shape)} is too small for a kernel of {list(kernel)}"


def padded_for(
    builder: Builder, x: Tensor, slides: Sequence[Slide], fill: Operand = 0, is_apart: bool = False
) -> Tensor:
    """One that `is_apart` gets a kernel of its own, which vectorizes even with one channel."""
    x = x.transpose([0, *range(2, x.rank), 1]).with_unit_axes()
    if x.is_contiguous and all(not s.before and is_at_most(s.reach, s.size) for s in slides):
        return x

    def element(n: Index, *rest: Index) -> Expression:
        at = [index - slide.before for index, slide in zip(rest, slides, strict=False)]
        return apply("if", within(at, [slide.size for slide in slides]), x(n, *at, rest[-1]), fill)

    shape = (
        x.shape[0],
        *(greatest(s.before + s.size + s.after, s.reach) for s in slides),
        x.shape[-1],
    )
    if is_apart:
        return builder.compute("padded", shape, element).with_unit_axes()
    return builder.add(
        compute("pad", shape, element, axis_names(slides, "n {} c")), "pad"
    ).with_unit_axes()


def axis_names(slides: Sequence[Slide], whole: str, each: str = "{0}") -> str:
    return whole.format(" ".join(each.format(slide.name) for slide in slides))


def channels_first(x: Tensor) -> Tensor:
    return x.transpose([0, x.rank - 1, *range(1, x.rank - 1)])
