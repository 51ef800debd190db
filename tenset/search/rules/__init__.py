"""Sketch rules. Each looks at a compute graph, and returns a sketch if it fits."""

from tenset.search.rules.attention import attention_rule
from tenset.search.rules.chain import chain_rule
from tenset.search.rules.groups import groups_rule
from tenset.search.rules.routine import routine_rule
from tenset.search.rules.rows import rows_rule
from tenset.search.rules.thin import thin_rule
from tenset.search.sketch import Rule

RULES: dict[str, Rule] = {
    "chain": chain_rule,
    "groups": groups_rule,
    "rows": rows_rule,
    "thin": thin_rule,
    "routine": routine_rule,
    "attention": attention_rule,
}
