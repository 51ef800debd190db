"""Matrix products: Gemm, MatMul and Einsum."""

import math
import string
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType

from tenset.frontend.builder import Builder, Element
from tenset.frontend.facts import require
from tenset.frontend.tensor import Linear, Tensor, broadcast_shape, is_affine
from tenset.frontend.translate.elementwise import add, mul, scale_and_shift
from tenset.frontend.translate.site import Site, Translator
from tenset.program.expression import Expression
from tenset.program.graph import compute
from tenset.program.index import Index
from tenset.program.size import content, equal, is_open


def matmul(builder: Builder, a: Tensor, b: Tensor, order: Sequence[int] = ()) -> Tensor:
    """As NumPy's, for operands of two axes or more. A batched result is stored in `order`."""
    why = f"{a.dtype} {list(a.shape)} cannot be multiplied by {b.dtype} {list(b.shape)}"
    require(a.dtype == b.dtype and equal(a.shape[-1], b.shape[-2]), why)
    if not a.size or not b.size:
        shape = (*broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        return builder.constant(0, a.dtype).broadcast(shape)
    if (
        builder.scaled
        and a.dtype.is_float
        and (found := _patterns().matmul_of_codes(builder, a, b, order))
    ):
        return found
    return contracted(builder, a, b, order)


def _patterns() -> ModuleType:
    from tenset.frontend.translate.quantized import patterns  # which needs this module first

    return patterns


def contracted(
    builder: Builder, a: Tensor, b: Tensor, order: Sequence[int], multiply: Element = mul
) -> Tensor:
    """`matmul`, for shapes that fit and are not empty."""
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    if math.prod(b.shape[:-2]) == 1:
        result = _dense(builder, a, b.reshape(b.shape[-2:]), shape, multiply)
        return result if multiply is mul else replace(result, linear=None)
    a, b = (builder.affine(x).broadcast(batch + x.shape[-2:]) for x in (a, b))
    stored = [axis for axis in order or range(len(shape)) if shape[axis] != 1 or axis >= len(batch)]
    names = [*(f"b{axis}" for axis in range(len(batch))), "i", "j"]

    def element(*at: Index) -> Expression:
        given = dict(zip(stored, at, strict=False))
        *outer, i, j = (given.get(axis, Index()) for axis in range(len(shape)))
        return multiply(a(*outer, i, at[-1]), b(*outer, at[-1], j))

    stage = compute(
        "batch_matmul",
        [shape[axis] for axis in stored],
        element,
        " ".join(names[axis] for axis in stored),
        a.shape[-1:],
        "k",
    )
    return builder.add(stage, "matmul").view(shape, lambda *at: (at[axis] for axis in stored))


def _dense(
    builder: Builder, a: Tensor, b: Tensor, shape: Sequence[int], multiply: Element
) -> Tensor:
    rows = builder.affine(a.reshape((math.prod(a.shape[:-1]), a.shape[-1]))).with_unit_axes()

    def build(weight: Tensor, bias: Tensor | None) -> Tensor:
        columns = builder.affine(weight).with_unit_axes()
        stage = compute(
            "dense",
            (rows.shape[0], shape[-1]),
            lambda i, j, k: multiply(rows(i, k), columns(k, j)),
            "i j",
            b.shape[:1],
            "k",
        )
        result = builder.add(stage, "matmul")
        result = builder.map("bias", add, result, bias) if bias else result
        return replace(result.reshape(shape), linear=Linear(build, weight, bias, 1, len(shape) - 1))

    return build(b, None)


def _order_of_values(a: Tensor, b: Tensor) -> list[int]:
    """For attention's context, where the transpose after it is out of sight."""
    return list(b.order) if a.rank == b.rank and b.order[-1] == b.rank - 1 else []


def _with_heads_apart(a: Tensor, b: Tensor) -> list[Tensor] | None:
    """Attention may join an open batch and its heads into one axis. Apart, they need no copy."""
    if a.rank != 3 or b.rank != 3 or a.shape[0] != b.shape[0] or not is_open(a.shape[0]):
        return None
    heads = content(a.shape[0])
    apart = [x.reshape((x.shape[0] // heads, heads, *x.shape[1:])) for x in (a, b)]
    helps = not is_affine(*a.indices, *b.indices)
    return apart if helps and all(is_affine(*x.indices) for x in apart) else None


def _matmul(site: Site) -> Tensor:
    a, b = site[0], site[1]
    if apart := _with_heads_apart(a, b):
        result = matmul(site.builder, apart[0], apart[1], _order_of_values(*apart))
        return result.reshape((*a.shape[:2], b.shape[2]))
    order: list[int] = []
    if len(site.readers) == 1 and site.readers[0].op_type == "Transpose":
        # Attention's context: stored as it will be transposed, the reshape after it is free.
        wanted = [axis for attribute in site.readers[0].attribute for axis in attribute.ints]
        if sorted(wanted) == list(range(max(a.rank, b.rank))) and wanted[-1] == max(wanted):
            order = wanted
    else:
        order = _order_of_values(a, b)
    is_plain = a.rank > 1 and b.rank > 1
    return of_vectors_too(partial(matmul, site.builder, order=order if is_plain else ()), a, b)


def of_vectors_too(product: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    if a.rank > 1 and b.rank > 1:
        return product(a, b)
    result = product(a if a.rank > 1 else a.along(1, 2), b if b.rank > 1 else b.along(0, 2))
    *batch, rows, columns = result.shape
    return result.reshape(batch + [rows] * (a.rank > 1) + [columns] * (b.rank > 1))


def _gemm(site: Site) -> Tensor:
    builder = site.builder
    a, b = site[0], site[1].transpose((1, 0) if site.attribute("transB", 0) else (0, 1))
    if site.attribute("transA", 0) and a.rank > 1:
        a = a.transpose((*range(a.rank - 2), a.rank - 1, a.rank - 2))
    result = matmul(builder, a, b) if a.rank > 1 else matmul(builder, a.along(1, 2), b).along(0, 1)
    alpha, beta = site.attribute("alpha", 1.0), site.attribute("beta", 1.0)
    bias = site.optional(2) if beta else None
    if bias and beta != 1:
        bias = builder.map("scale", lambda x: x * beta, bias)
    if bias and alpha == 1 and result.window.buffer in builder.scaled:
        return _patterns().added(builder, result, bias)
    scale = builder.constant(alpha, a.dtype) if alpha != 1 else None
    return scale_and_shift(builder, result, scale, bias) if scale or bias else result


def _terms(equation: str, operands: Sequence[Tensor]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with an ellipsis spelled out."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [x.rank - len(term.replace(".", "")) for term, x in zip(terms, operands, strict=True)]
    spare = "".join(c for c in string.ascii_letters if c not in equation)[: max(hidden)]
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    return (
        [
            term.replace("...", spare[len(spare) - count :])
            for term, count in zip(terms, hidden, strict=True)
        ],
        result.replace("...", spare),
    )


def _einsum(site: Site) -> Tensor:
    builder = site.builder
    terms, result = _terms(site.attribute("equation"), site.tensors)
    sizes: dict[str, int] = {}
    for term, operand in zip(terms, site.tensors, strict=True):
        for letter, size in zip(term, operand.shape, strict=True):
            (sizes[letter],) = broadcast_shape((sizes.get(letter, 1),), (size,))

    def arranged(x: Tensor, term: str, letters: Sequence[str]) -> Tensor:
        """With these axes in this order, and summed over its others."""
        every = [*letters, *dict.fromkeys(c for c in term if c not in letters)]
        x = x.broadcast(tuple(sizes[c] for c in term))
        x = x.view((sizes[c] for c in every), lambda *at: (at[every.index(c)] for c in term))
        total = builder.reduce("sum", x, range(len(letters), len(every)))
        return total.reshape(x.shape[: len(letters)])

    def size_of(letters: Sequence[str]) -> int:
        return math.prod(sizes[c] for c in letters)

    x, term = site[0], terms[0]
    for number, other in enumerate(terms[1:], 1):
        needed = result + "".join(terms[number + 1 :])
        shared = [c for c in dict.fromkeys(term) if c in other]
        batch, inner = [c for c in shared if c in needed], [c for c in shared if c not in needed]
        rows, columns = (
            [c for c in dict.fromkeys(letters) if c not in shared and c in needed]
            for letters in (term, other)
        )
        outer = [sizes[c] for c in batch]
        a = arranged(x, term, batch + rows + inner).reshape([*outer, size_of(rows), size_of(inner)])
        b = arranged(site[number], other, batch + inner + columns).reshape(
            [*outer, size_of(inner), size_of(columns)]
        )
        term = "".join(batch + rows + columns)
        x = matmul(builder, a, b).reshape([sizes[c] for c in term])
    return arranged(x, term, result)


TRANSLATORS: dict[str, Translator] = {"Einsum": _einsum, "Gemm": _gemm, "MatMul": _matmul}
