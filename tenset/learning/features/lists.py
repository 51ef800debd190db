"""The two kinds of feature rows. A dataset holds one kind, and a model learns from one."""

from typing import NamedTuple

from tenset.learning.features.names import (
    FEATURE_NAMES,
    PROGRAM_FEATURES,
    STATEMENT_FEATURES,
    STATEMENT_SLOTS,
)

STORE_SLOTS, STORE_WIDTH = 8, 164  # the width is that of TVM's PerStoreFeature at its defaults


class FeatureList(NamedTuple):
    """A row has `slots` statements side by side. Its other columns are about the whole program."""

    name: str
    origin: str  # for messages
    names: tuple[str, ...]
    first_statement: int  # its first column
    slots: int
    statement_width: int


LOOP_NEST = FeatureList(
    "loop nest",
    "auto_scheduler's or tenset's programs",
    FEATURE_NAMES,
    len(PROGRAM_FEATURES),
    STATEMENT_SLOTS,
    len(STATEMENT_FEATURES),
)
PER_STORE = FeatureList(
    "per store",
    "MetaSchedule's programs",
    tuple(f"store{slot}.{column}" for slot in range(STORE_SLOTS) for column in range(STORE_WIDTH)),
    0,
    STORE_SLOTS,
    STORE_WIDTH,
)
FEATURE_LISTS = {each.name: each for each in (LOOP_NEST, PER_STORE)}
