"""Lines of C++."""

from collections.abc import Sequence

BARRIER = "__syncthreads();"

Lines = list[str]


def block(head: str, body: Sequence[str]) -> Lines:
    return [f"{head} {{".lstrip(), *(f"  {line}" for line in body), "}"]


def loop(name: str, count: int, body: Sequence[str], unrolls: bool = True, first: int = 0) -> Lines:
    head = f"for (int {name} = {first}; {name} < {count}; {name}++)"
    return ["#pragma unroll"] * unrolls + block(head, body)
