"""Makes the repairs that the spec asks for, and then those that answer the target's refusals."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir
from onnx_ir.passes import common as passes

from modelkiln.contracts.complaint import Complaint
from modelkiln.contracts.refusal import gist, lacks_memory
from modelkiln.contracts.report import DeclinedRepair, Repair
from modelkiln.graph.normal_form import OPSET, prepare
from modelkiln.graph.origins import REFUSED
from modelkiln.repairs import interface, report_entries
from modelkiln.repairs.application import applied, first_match
from modelkiln.repairs.conditions import CERTAIN, Kind, faults
from modelkiln.repairs.ranking import ranked
from modelkiln.repairs.registry import is_shared
from modelkiln.repairs.rule import Context, RepairDeclined, Rule

log = logging.getLogger(__name__)

MAX_STEPS = 64
"""The most rules that one job applies. Past it, the job fails with the target's complaint."""


@dataclass(frozen=True)
class Step:
    """One rule, applied wherever it matched."""

    rule: Rule
    result: Context
    repairs: list[Repair]
    dump: tuple[str, str]
    """The name and the text of its before and after."""


class Repairer:
    def __init__(
        self, start: Context, rules: Sequence[Rule], ask: Callable[[ir.Model], list[Complaint]]
    ) -> None:
        """`ask` gives the parser's complaints. `start.model` is changed."""
        self.steps: list[Step] = []
        self._start, self._rules, self._ask = start, list(rules), ask
        self._declined: dict[Rule, list[DeclinedRepair]] = {}
        self._settled: int | None = None
        """How many steps there were when the interface became final."""
        self._ahead: list[Step] = []
        """Steps from the current graph that were made, and set aside."""
        try:
            prepare(start.model)
        except Exception as error:
            why = f"Repairs need opset {OPSET}, and the graph cannot be raised to it: {gist(error)}"
            for rule in rules:
                if node := first_match(rule, start):
                    self._ban(rule, [report_entries.declined(rule, RepairDeclined(why, node=node))])
            self._rules.clear()
        for rule in self._rules:
            rule.survey(start)

    def copy(self) -> Repairer:
        """Gives one that can take or drop steps, while this one stays as it is."""
        other = copy.copy(self)
        other.steps, other._rules, other._declined = (
            [*self.steps],
            [*self._rules],
            {**self._declined},
        )
        return other

    @property
    def current(self) -> Context:
        return self.steps[-1].result if self.steps else self._start

    @property
    def declined(self) -> list[DeclinedRepair]:
        return [entry for entries in self._declined.values() for entry in entries]

    @property
    def danger(self) -> DeclinedRepair | None:
        """What keeps the graph from the builder, and could be repaired under a wider setting."""
        entries = (e for rule, found in self._declined.items() if rule.preempts for e in found)
        return next((entry for entry in entries if entry.setting == "repairs"), None)

    def advance(self, complaints: Sequence[Complaint]) -> bool:
        """Goes on until the parser is content or no rule applies. Tells whether any did."""
        before = len(self.steps)
        if self._settled is None:
            self._settle_interface()
            complaints = complaints if len(self.steps) == before else ()
        while len(self.steps) < MAX_STEPS:
            if not any(self._take(rule) for rule in self._rules[:] if rule.preempts):
                complaints = complaints or self._ask(self.current.model)
                _mark_refused(self.current.model, complaints)
                rules = ranked(self._rules, self.current, complaints) if complaints else []
                if not any(map(self._take, rules)):
                    break
            complaints = ()
        return len(self.steps) > before

    def replay(self, names: Sequence[str]) -> bool:
        """Applies those rules in that order. Tells whether each changed the graph."""
        rules = {name_of(rule): rule for rule in self._rules}
        return all(name in rules and self._take(rules[name]) for name in names)

    def drop(self, index: int, reason: str, setting: str | None = None) -> None:
        """Undoes a step and those after it. Its rule is not tried again."""
        step = self.steps[index]
        del self.steps[index:]
        self._ahead = []
        if self._settled is not None and index < self._settled:
            self._settled = None
        log.warning("Dropped the repair %s. %s", step.rule.code, reason)
        self._ban(step.rule, [report_entries.dropped(r, reason, setting) for r in step.repairs])

    def _ban(self, rule: Rule, why: list[DeclinedRepair]) -> None:
        self._rules.remove(rule)
        self._declined[rule] = why

    def _settle_interface(self) -> None:
        """Pads and widens what the spec asks for, by the graph alone, and so alike everywhere.

        Padding may need other repairs first, and shows only at its end whether an output changes.
        So every repair is made, and those that the interface did not need are set aside again.
        """
        first = len(self.steps)
        while len(self.steps) < MAX_STEPS and any(map(self._take, self._towards_the_interface())):
            pass
        results = [self._start, *(step.result for step in self.steps)]
        for count, result in enumerate(results[first:-1], first):
            if interface.of(result) == interface.of(results[-1]) and not interface.unpadded(result):
                self.steps, self._ahead = self.steps[:count], self.steps[count:]
                codes = ", ".join(step.rule.code for step in self._ahead)
                log.info(
                    "The inputs and outputs do not need %s, so that is set aside until the target "
                    "refuses.",
                    codes,
                )
                break
        self._settled = len(self.steps)

    def _towards_the_interface(self) -> list[Rule]:
        """None are left once nothing is due, and no list is left to hide what may be."""
        context = self.current
        if not interface.is_asked_for(context.spec):
            return []
        kinds = {fault.kind for fault in faults(context)}
        if Kind.LIST not in kinds and not _is_any_due(context, self._rules):
            return []
        # A target's own rules may depend on its release.
        rules = [rule for rule in self._rules if is_shared(rule) or rule.changes_interface]
        rules = [r for r in rules if r.preempts or not r.is_loose or r.cures & kinds & CERTAIN]
        # Unrolling may spare the outputs their padding, but not where the data selects.
        selects = bool(kinds & interface.SELECTED)
        return sorted(rules, key=lambda rule: (not rule.preempts, rule.is_loose and selects))

    def _may_take(self, rule: Rule) -> bool:
        if not (rule.changes_interface and interface.is_asked_for(self.current.spec)):
            return True
        return self._settled is None and _is_any_due(self.current, [rule])

    def _take(self, rule: Rule) -> bool:
        if not self._may_take(rule):
            return False
        if self._ahead and self._ahead[0].rule is rule:
            self.steps.append(self._ahead[0])
            self._ahead = self._ahead[1:]
            log.info("The repair %s is needed after all.", rule.code)
            return True
        self._declined.pop(rule, None)
        if (node := first_match(rule, self.current)) is None:
            return False
        try:
            result = applied(rule, self.current)
        except Exception as error:
            if lacks_memory(error):
                raise
            log.exception("The repair %s failed.", rule.code)
            why = RepairDeclined(f"It stopped on {type(error).__name__}: {gist(error)}", node=node)
            self._ban(rule, [report_entries.declined(rule, why)])
            return False
        self._declined[rule] = [report_entries.declined(rule, why) for why in result.declined]
        for reason in dict.fromkeys(why.reason for why in result.declined):
            log.info("The repair %s declined. %s", rule.code, reason)
        if result.changes:
            name = f"repair-{len(self.steps) + 1}-{rule.code}.txt"
            repairs = report_entries.repairs(rule, self.current, result, name)
            log.info("Repair %s, in %d places: %s", rule.code, len(result.changes), rule.summary)
            dump = name, report_entries.before_and_after(rule, result.changes)
            self.steps.append(Step(rule, replace(result, changes=[]), repairs, dump))
            self._ahead = []
        return bool(result.changes)


def _mark_refused(model: ir.Model, complaints: Sequence[Complaint]) -> None:
    """A parser stops at the first node of an operator, so the others of it are marked too."""
    nodes, names = list(model.graph.all_nodes()), {complaint.node for complaint in complaints}
    refused = {node.op_type for node in nodes if node.name and node.name in names}
    refused |= {each.op for each in complaints if each.op and each.phase == "parse"}
    for node in nodes:
        if node.op_type in refused:
            node.metadata_props[REFUSED] = "1"


def name_of(rule: Rule) -> str:
    """What a recipe calls it. One code can stand for several rules."""
    return type(rule).__name__


def is_dangerous(context: Context, rules: Sequence[Rule]) -> bool:
    """Whether the graph is to be repaired before the builder sees it."""
    if any(first_match(rule, context) for rule in rules if rule.preempts):
        return True
    if context.model.functions and interface.is_asked_for(context.spec):  # rules do not look there
        passes.InlinePass()(model := context.model.clone())
        context = replace(context, model=model)
    return _is_any_due(context, rules)


def _is_any_due(context: Context, rules: Sequence[Rule]) -> bool:
    is_asked = interface.is_asked_for(context.spec)
    return is_asked and any(first_match(rule, context, if_due=True) for rule in rules)
