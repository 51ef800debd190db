"""What becomes of the buffers of an open network: which are outputs, and where the others end."""

from collections.abc import Collection, Iterable, Sequence

from tenset.frontend.network import Action, Branch, Network, all_actions


def output_flows(network: Network) -> dict[str, int]:
    """By buffer, the port of an output that it may become. A loop's results are copied instead,
    as no turn knows that it is the last."""
    branches = [each for each in all_actions(network.actions) if isinstance(each, Branch)]
    sources = {
        name: (branch.then.results[at], branch.otherwise.results[at])
        for branch in branches
        for at, name in enumerate(branch.results)
    }
    flows: dict[str, int] = {}
    for port, result in enumerate(network.results, len(network.inputs)):
        stack = [result]
        while stack:
            if (name := stack.pop()) not in flows:
                flows[name] = port
                stack += sources.get(name, ())
    return flows


def last_uses(
    actions: Sequence[Action], results: Collection[str], inherited: Iterable[str]
) -> dict[int, list[str]]:
    """The buffers that a block writes or inherits, by the last action that uses them. Those that
    none uses are at -1, and results come after all actions."""
    links = [action.links for action in actions]
    last_use = dict.fromkeys(inherited, -1)
    for at, each in enumerate(links):
        last_use |= {name: at for name in each.reads if name in last_use}
        last_use |= dict.fromkeys(each.writes, at)
    ending: dict[int, list[str]] = {}
    for name, at in last_use.items():
        ending.setdefault(len(actions) if name in results else at, []).append(name)
    return ending
