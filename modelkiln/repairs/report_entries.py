"""What the report and the dumps say of a repair."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from modelkiln.contracts.codes import Caution
from modelkiln.contracts.refusal import caution
from modelkiln.contracts.report import DeclinedRepair, Finding, Location, Repair
from modelkiln.graph import nesting, origins
from modelkiln.repairs.rule import Change, Context, RepairDeclined, Rule

UNVERIFIABLE = "No repair is tried, since this graph cannot be run here to verify one."
_MOST_CHANGES_SHOWN = 50
_MOST_NODES_SHOWN = 400
_LITTLE_WORK = 10**7
"""So many operations take a GPU about as long as starting a few kernels."""


def repairs(rule: Rule, before: Context, result: Context, dump: str) -> list[Repair]:
    """One for each line of the user's code; in an ONNX upload, one for each node."""
    groups: dict[object, list[Change]] = defaultdict(list)
    for change in result.changes:
        groups[str(origins.place_of(change.node)), change.summary].append(change)
    entries = [_repair(rule, changes, result, dump) for changes in groups.values()]
    # A rule may also replace the nodes after those that it names, which count towards its first.
    left = {node.name for node in result.model.graph.all_nodes()}
    gone = {n.name: n for n in before.model.graph.all_nodes()}
    own = [
        [gone.pop(c.node.name) for c in changes if c.node.name in gone]
        for changes in groups.values()
    ]
    if own:
        own[0] += [node for name, node in gone.items() if name not in left]
    return [
        entry.model_copy(update={"work_before": before.work.total(nodes)})
        for entry, nodes in zip(entries, own, strict=True)
    ]


def costly(made: Sequence[Repair], result: Context) -> list[Finding]:
    """Warns of the most costly repair, if the repairs have added most of the graph's work."""

    def added(repair: Repair) -> int:
        return (repair.work or 0) - (repair.work_before or 0)

    if (more := sum(map(added, made))) < _LITTLE_WORK or 2 * more < (total := result.total_work):
        return []
    worst = max(made, key=added)
    summary = (
        f"The repairs add about {min(more / total, 0.99):.0%} of the graph's work, most of it in "
        f"`{worst.code}`, which takes {worst.work:,} operations instead of {worst.work_before:,}. "
        "unrepaired.onnx is the faster file for a runtime that takes it."
    )
    return [caution(Caution.COSTLY_REPAIR, summary, worst.location)]


def _repair(rule: Rule, changes: Sequence[Change], result: Context, dump: str) -> Repair:
    added = [node for change in changes for node in change.added if node.graph is not None]
    return Repair(
        code=rule.code,
        summary=changes[0].summary or rule.summary,
        location=origins.place_of(changes[0].node),
        op=origins.operator_of(changes[0].node),
        count=len(changes),
        exact=rule.exact,
        changes_interface=rule.changes_interface,
        nodes=len(added) - sum(change.removed for change in changes),
        bytes=result.sizes.largest_bytes(added),
        work=result.work.total({n: None for top in added for n in (top, *nesting.inside(top))}),
        dump=dump,
    )


def declined(rule: Rule, why: RepairDeclined) -> DeclinedRepair:
    place = origins.place_of(why.node) if why.node else Location()
    return DeclinedRepair(code=rule.code, reason=why.reason, setting=why.setting, location=place)


def dropped(repair: Repair, reason: str, setting: str | None) -> DeclinedRepair:
    return DeclinedRepair(
        code=repair.code, reason=reason, setting=setting, location=repair.location, dropped=True
    )


def before_and_after(rule: Rule, changes: Sequence[Change]) -> str:
    lines = [f"# {rule.code}: {rule.summary}"]
    for change in changes[:_MOST_CHANGES_SHOWN]:
        nodes = [node for node in change.added if node.graph is not None]
        lines += ["", f"# before, at {origins.place_of(change.node)}", change.before, "# after"]
        lines += map(str, nodes[:_MOST_NODES_SHOWN])
        if len(nodes) > _MOST_NODES_SHOWN:
            lines.append(f"[cut: {len(nodes) - _MOST_NODES_SHOWN:,} more nodes]")
    if len(changes) > _MOST_CHANGES_SHOWN:
        lines.append(f"[cut: {len(changes) - _MOST_CHANGES_SHOWN:,} more places]")
    return "\n".join(lines) + "\n"
