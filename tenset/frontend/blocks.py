"""Turn what a builder has collected in one block into actions: drop what nothing needs, fuse the
drafts into kernels, and put each guard as early as it can run."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from tenset.frontend import convolution_groups, softmax_groups
from tenset.frontend.assembly import assemble
from tenset.frontend.attention_drafts import with_attention
from tenset.frontend.builder import Builder
from tenset.frontend.facts import Facts
from tenset.frontend.fusion import Group, partition
from tenset.frontend.ledger import Draft, Scope
from tenset.frontend.network import Action, Block, Guard, Links, Native
from tenset.frontend.siblings import with_siblings_merged
from tenset.frontend.tensor import Window
from tenset.program.expression import Expression, Load
from tenset.program.size import size_of, symbols_of

Item = Draft | Action
# From all groups, the buffers that must be stored and the constants, to each kernel's groups.
Join = Callable[[Sequence[Group], Collection[str], Collection[str]], list[list[Group]]]

_JOINS: tuple[Join, ...] = (softmax_groups.joined, convolution_groups.joined)


def closed(
    builder: Builder,
    scope: Scope,
    results: Sequence[str],
    sizes: Sequence[int] = (),
    renamed: Mapping[str, str] | None = None,
) -> Block:
    """`renamed` gives the buffers that are a fixed network's outputs their ports' names."""
    facts = scope.facts
    items = [builder.drafts[each] if isinstance(each, str) else each for each in scope.items]
    guards = [
        replace(guard, inputs=tuple(builder.inputs_behind(sizes=[guard.condition])))
        for guard in facts.guards
    ]
    items = _needed(items, facts, results, [*sizes, *(guard.condition for guard in guards)])
    drafts = {each.buffer: each for each in items if isinstance(each, Draft)}
    stored = {*results, *(buffer for buffer, draft in drafts.items() if draft.error)}
    stored.update(buffer for x in items if not isinstance(x, Draft) for buffer in x.links.reads)
    if builder.joins:
        kernels = _joined_kernels(builder, drafts, stored)
    elif builder.merges_siblings:
        kernels = [[group] for group in _merged_groups(builder, drafts, stored)]
    else:
        kernels = [[group] for group in partition(drafts, stored)]
    nodes = {
        own[-1].members[-1].buffer: assemble(own, builder.constants, renamed or {})
        for own in kernels
    }
    placed = (nodes.get(each.buffer) if isinstance(each, Draft) else each for each in items)
    actions = tuple(_with_guards([each for each in placed if each], guards))
    return Block(actions, tuple(results), tuple(sizes))


def _merged_groups(
    builder: Builder, drafts: Mapping[str, Draft], stored: Collection[str]
) -> list[Group]:
    groups = partition(drafts, stored)
    merged = with_siblings_merged(builder, drafts, groups, stored)
    return groups if merged == drafts else partition(merged, stored)


def _joined_kernels(
    builder: Builder, drafts: Mapping[str, Draft], stored: Collection[str]
) -> list[list[Group]]:
    """Each join sees all groups. Of two that want the same one, the earlier has it."""
    groups = _merged_groups(builder, with_attention(drafts, stored, builder.constants), stored)
    kernel_of: dict[Group, list[Group]] = {}
    for kernel in (each for join in _JOINS for each in join(groups, stored, builder.constants)):
        if kernel_of.keys().isdisjoint(kernel):
            kernel_of |= dict.fromkeys(kernel, kernel)
    return [own for group in groups if (own := kernel_of.get(group, [group]))[-1] is group]


def _needed(
    items: Sequence[Item], facts: Facts, results: Iterable[str], sizes: Sequence[int]
) -> list[Item]:
    buffers, numbers, kept = set(results), {each.number for each in symbols_of(*sizes)}, []
    for item in reversed(items):
        if isinstance(item, Draft):
            if not (item.buffer in buffers or item.error):
                continue
            item = _in_current_terms(item, facts)
            reads = tuple(buffer for buffer, _ in item.reads)
            links = Links(reads, sizes=tuple(map(size_of, item.symbols)))
        else:
            links = item.links
            is_check = isinstance(item, Native) and not item.outputs
            is_used = any(symbol.number in numbers for symbol in links.defines)
            if buffers.isdisjoint(links.writes) and not (is_used or is_check):
                continue
        kept.append(item)
        buffers.update(links.reads)
        numbers.update(symbol.number for symbol in symbols_of(*links.sizes))
    return kept[::-1]


def _in_current_terms(draft: Draft, facts: Facts) -> Draft:
    """Fusion goes by the forms of sizes. But no stage may have an extent of 0 for sure."""
    stage = draft.stage
    if not draft.symbols:
        return draft
    extents = [axis.extent for axis in stage.axes + stage.reduce_axes]
    extents += [size for _, load in draft.reads for size in Window.of(load).shape]
    if 0 in map(facts.current, extents):
        return draft

    def on_load(load: Load) -> Expression:
        return replace(load, tensor=Window.of(load).with_sizes(facts.current).name)

    return replace(draft, stage=stage.with_sizes(facts.current, on_load))


def _with_guards(actions: Sequence[Action], guards: Sequence[Guard]) -> Iterator[Action]:
    ends = {s.number: at + 1 for at, each in enumerate(actions) for s in each.links.defines}
    before: dict[int, list[Guard]] = {}
    for guard in guards:
        at = max(ends.get(symbol.number, 0) for symbol in symbols_of(guard.condition))
        before.setdefault(at, []).append(guard)
    yield from before.get(0, ())
    for at, action in enumerate(actions, 1):
        yield action
        yield from before.get(at, ())
