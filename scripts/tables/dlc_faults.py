"""The table of what QNN gets wrong on some values, with the repair for each."""

from modelkiln.targets.dlc.repairs import WRONG_ON_SOME_VALUES

PAGE = "dlc.md"


def tables() -> dict[str, list[list[str]]]:
    rows = [[f"`{rule.code}`", str(rule.fault)] for rule in WRONG_ON_SOME_VALUES]
    return {"faults": [["Repair", "Why it is needed"], *rows]}
