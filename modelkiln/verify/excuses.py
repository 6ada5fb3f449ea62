"""Counts what the referee has excused in one check, and caps it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from modelkiln.contracts.codes import Caution
from modelkiln.contracts.refusal import caution
from modelkiln.contracts.report import Check, Finding
from modelkiln.verify.referee import Ruling

MOST_OPEN = 0.1
"""An input is set aside if the model leaves more than this share of an output open on it."""
MOST_SET_ASIDE = 0.75
"""If more than this share of the inputs is set aside, the job fails and asks for samples."""
MOST_DECISIONS = 0.005
"""Rounding makes few ties. More than this share of an output is a rule that differs."""
_MOST_REORDERED_BY_AN_ENGINE = 0.95
"""Takes the place of `MOST_OPEN` for the order of ties, since an engine's graph has passed."""


@dataclass
class Excuses:
    inputs: int
    most_decisions: Mapping[str, float]
    """By output, over all inputs."""
    any_order: bool
    """Whether the graph has passed already, and what runs it may order equal values as it likes."""
    ties: int = 0
    rounded: int = 0
    _decisions: Counter[str] = field(default_factory=Counter)
    _set_aside: Counter[str] = field(default_factory=Counter)

    def sets_aside(self, ruling: Ruling, size: int) -> bool:
        most_reordered = _MOST_REORDERED_BY_AN_ENGINE if self.any_order else MOST_OPEN
        return ruling.is_void or (
            ruling.ties.get("rounding", 0) > MOST_OPEN * size
            or ruling.ties.get("open", 0) > most_reordered * size
        )

    def count(self, name: str, ruling: Ruling) -> bool:
        """Tells whether the output is still within its cap."""
        cancelled = ruling.ties.get("rounding", 0) * ruling.is_smooth
        self.ties += sum(ruling.ties.values()) + ruling.reordered - cancelled
        self.rounded += ruling.rounded + cancelled
        self._decisions[name] += ruling.ties.get("decision", 0)
        return self._decisions[name] <= self.most_decisions[name]

    def count_set_aside(self, name: str) -> bool:
        """Tells whether enough inputs are left for the output."""
        self._set_aside[name] += 1
        return self._set_aside[name] <= MOST_SET_ASIDE * self.inputs


def tie_warnings(check: Check) -> list[Finding]:
    """What a check that passed left out: ties, and inputs that went past a bound."""
    findings, parts = [], []
    if check.ties:
        parts.append(
            f"{check.ties} values over {len(check.trials)} test inputs differ from the model's, "
            "each because of a tie that the model itself may break either way"
        )
    if check.set_aside:
        parts.append(
            f"{check.set_aside} test inputs were set aside, since the model's own rounding or "
            "ties change much of an output on them"
        )
    if parts:
        findings.append(caution(Caution.NEAR_TIES, f"On {check.runner}, {'; and '.join(parts)}."))
    if check.overflows:
        summary = (
            f"On {check.runner}, {check.overflows} of {check.overflows + len(check.trials)} test "
            "inputs went past the spec's bound on a size. The graph flagged each, and they were "
            "not compared. Raise `pad_to` if real inputs can be like them."
        )
        findings.append(caution(Caution.WEAK_CHECK, summary))
    if check.unequal_refused:
        summary = (
            f"{check.runner} gave an error for {check.unequal_refused} test inputs in which axes "
            "that usually have the same size differ, though the model takes them. Send equal sizes."
        )
        findings.append(caution(Caution.WEAK_CHECK, summary))
    return findings
