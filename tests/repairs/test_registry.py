"""Rules are found where they are defined."""

import pytest

from modelkiln import Spec
from modelkiln.repairs import registry
from modelkiln.targets.repair_trials import rules_for

OWN = """
from modelkiln.repairs.operators import bitwise, fourier
from modelkiln.repairs.operators.einsum_letters import EinsumLetters

class Borrowed(bitwise.Bitwise):
    order = 1

class Fourier(fourier.Fourier):
    order = 9999
"""


def names(rules):
    return [type(rule).__name__ for rule in rules]


def test_a_new_target_gets_the_rules_that_name_no_target():
    rules = registry.rules_of("new", "no_such_package")
    assert "Fourier" in names(rules)
    assert not any(rule.targets for rule in rules)
    assert [rule.code for rule in rules if rule.preempts] == ["runtime-operator"]


def test_a_targets_own_rules_join_the_shared_ones_and_replace_their_namesakes(
    tmp_path, monkeypatch
):
    (tmp_path / "new_repairs.py").write_text(OWN)
    monkeypatch.syspath_prepend(tmp_path)
    shared = names(registry.rules_of("new", "no_such_package"))
    shared.remove("Fourier")
    assert names(registry.rules_of("new", "new_repairs")) == ["Borrowed", *shared, "Fourier"]


def test_no_two_shared_rules_have_one_name_and_each_serves_the_targets_that_it_names():
    rules = registry.rules_in(registry.SHARED)
    assert len(set(names(rules))) == len(rules)
    for target in {target for rule in rules for target in rule.targets or ()}:
        served = names(rules_for(Spec(target=target, repairs="all")))
        assert set(names(rule for rule in rules if target in (rule.targets or ()))) <= set(served)


@pytest.mark.parametrize(
    ("level", "changes"), [("none", set()), ("safe", {False}), ("all", {False, True})]
)
def test_only_all_allows_a_rule_that_changes_the_interface(level, changes):
    rules = rules_for(Spec(target="tensorrt", repairs=level))
    assert {rule.changes_interface for rule in rules} == changes
