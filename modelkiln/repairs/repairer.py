"""Asks the target what it refuses, applies the rule that answers that, and asks again."""

from __future__ import annotations

import copy
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from modelkiln.contracts.complaint import Complaint
from modelkiln.contracts.refusal import gist, lacks_memory
from modelkiln.contracts.report import DeclinedRepair, Repair
from modelkiln.graph.normal_form import OPSET, prepare
from modelkiln.repairs import report_entries
from modelkiln.repairs.application import applied
from modelkiln.repairs.rule import Context, RepairDeclined, Rule

log = logging.getLogger(__name__)

MAX_STEPS = 64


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
        try:
            prepare(start.model)
        except Exception as error:
            why = f"Repairs need opset {OPSET}, and the graph cannot be raised to it: {gist(error)}"
            for rule in rules:
                if node := _first_match(rule, start):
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
        while len(self.steps) < MAX_STEPS:
            if not any(self._take(rule) for rule in self._rules[:] if rule.preempts):
                complaints = complaints or self._ask(self.current.model)
                if not (complaints and any(map(self._take, self._ranked(complaints)))):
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
        log.warning("Dropped the repair %s. %s", step.rule.code, reason)
        self._ban(step.rule, [report_entries.dropped(r, reason, setting) for r in step.repairs])

    def _ban(self, rule: Rule, why: list[DeclinedRepair]) -> None:
        self._rules.remove(rule)
        self._declined[rule] = why

    def _ranked(self, complaints: Sequence[Complaint]) -> list[Rule]:
        """Those that answer a complaint, then the rest: a builder often blames the wrong node."""
        names = {complaint.node for complaint in complaints}
        named = [node for node in self.current.model.graph.all_nodes() if node.name in names]

        def answers(rule: Rule) -> bool:
            if rule.complaint and any(re.search(rule.complaint, c.reason) for c in complaints):
                return True
            return not rule.needs_complaint and bool(_first_match(rule, self.current, named))

        first = [rule for rule in self._rules if answers(rule)]
        return first + [r for r in self._rules if r not in first and not r.needs_complaint]

    def _take(self, rule: Rule) -> bool:
        self._declined.pop(rule, None)
        if (node := _first_match(rule, self.current)) is None:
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
            repairs = report_entries.repairs(rule, result, name)
            log.info("Repair %s, in %d places: %s", rule.code, len(result.changes), rule.summary)
            dump = name, report_entries.before_and_after(rule, result.changes)
            self.steps.append(Step(rule, replace(result, changes=[]), repairs, dump))
        return bool(result.changes)


def name_of(rule: Rule) -> str:
    """What a recipe calls it. One code can stand for several rules."""
    return type(rule).__name__


def is_dangerous(context: Context, rules: Sequence[Rule]) -> bool:
    """Whether the graph has something that the builder must not be shown."""
    return any(_first_match(rule, context) for rule in rules if rule.preempts)


def _first_match(
    rule: Rule, context: Context, nodes: Sequence[ir.Node] | None = None
) -> ir.Node | None:
    among = context.model.graph.all_nodes() if nodes is None else nodes
    try:
        return next((node for node in among if rule.matches(node, context)), None)
    except Exception:  # an uploaded graph may hold anything
        log.exception("The repair %s cannot read the graph.", rule.code)
        return None
