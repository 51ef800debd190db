"""TfIdfVectorizer on integers. Each n-gram of the pool is compared with each place of a row."""

from collections import defaultdict
from functools import reduce

import numpy as np

from tenset.frontend.facts import require
from tenset.frontend.tensor import Tensor
from tenset.frontend.translate.elementwise import add, minimum, mul
from tenset.frontend.translate.site import Site, Translator
from tenset.program.dtype import FLOAT32, INT64
from tenset.program.expression import Expression, all_of, apply, cast
from tenset.program.index import Index


def _vectorize(site: Site) -> Tensor:
    builder, x, mode = site.builder, site[0], site.attribute("mode")
    require(x.rank in (1, 2), f"its input is {list(x.shape)}, not one row or several")
    require(mode in ("TF", "IDF", "TFIDF"), f"its mode is {mode}")
    pool, columns = site.attribute("pool_int64s"), site.attribute("ngram_indexes")
    require(min(columns) >= 0, "one of its ngram_indexes is negative")
    starts, remaining, width = site.attribute("ngram_counts"), list(columns), max(columns) + 1
    counts = [builder.constant(0, FLOAT32).broadcast((*x.shape[:-1], width))]
    for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)], strict=True), 1):
        by_column = defaultdict(list)
        for gram in np.reshape(pool[start:end], (-1, length)):
            by_column[remaining.pop(0)].append(gram)
        is_wanted = site.attribute("min_gram_length") <= length <= site.attribute("max_gram_length")
        if by_column and is_wanted and x.size:
            counts.append(_occurrences(site, by_column, length, width))
    total = reduce(lambda *pair: builder.map("add", add, *pair), counts)
    if mode == "IDF":
        total = builder.map("present", lambda count: minimum(count, 1), total)
    if mode == "TF" or not (weights := site.attribute("weights", None)):
        return total
    factors = np.zeros(width, FLOAT32)
    factors[columns] = weights
    return builder.map("weighted", mul, total, builder.constant(factors))


def _occurrences(site: Site, by_column: dict[int, list], length: int, width: int) -> Tensor:
    """Of the n-grams of one length. Several may count towards one column."""
    builder, x = site.builder, site[0]
    depth = max(map(len, by_column.values()))
    table, is_used = np.zeros((width, depth, length), INT64), np.zeros((width, depth), FLOAT32)
    for column, own in by_column.items():
        table[column, : len(own)], is_used[column, : len(own)] = own, 1
    grams, used = builder.constant(table), builder.constant(is_used)

    def term(*at: Index) -> Expression:
        *row, column, gram, skip, first = at
        places = [first + (skip + 1) * k for k in range(length)]
        tests = (
            apply("eq", cast(x(*row, place), INT64), grams(column, gram, Index(k)))
            for k, place in enumerate(places)
        )
        found = mul(cast(all_of(*tests), FLOAT32), used(column, gram))
        return apply("if", apply("lt", places[-1], x.shape[-1]), found, 0)

    over = (depth, site.attribute("max_skip_count") + 1 if length > 1 else 1, x.shape[-1])
    return builder.compute("count", (*x.shape[:-1], width), term, (), over, kind="window")


TRANSLATORS: dict[str, Translator] = {"TfIdfVectorizer": _vectorize}
