"""What the report and the dumps say of a repair."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from modelkiln.contracts.report import DeclinedRepair, Location, Repair
from modelkiln.graph import origins
from modelkiln.repairs.rule import Change, Context, RepairDeclined, Rule

UNVERIFIABLE = "No repair is tried, since this graph cannot be run here to verify one."
_MOST_CHANGES_SHOWN = 50
_MOST_NODES_SHOWN = 400


def repairs(rule: Rule, result: Context, dump: str) -> list[Repair]:
    """One for each line of the user's code; in an ONNX upload, one for each node."""
    groups: dict[object, list[Change]] = defaultdict(list)
    for change in result.changes:
        groups[str(origins.place_of(change.node)), change.summary].append(change)
    return [_repair(rule, changes, result, dump) for changes in groups.values()]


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
