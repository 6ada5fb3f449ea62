"""The fields of a spec."""

from modelkiln.contracts.spec import Spec
from scripts.tables.fields import Reference

PAGE = "reference/spec.md"
_LEAD = """\
# The spec

A spec is a JSON or YAML object, and this page lists its fields. [Inputs](inputs.md) has examples,
and explains shape ranges, samples and the other ways to write a value.
"""


def text() -> str:
    schema = Spec.model_json_schema()
    schema["properties"]["callback"]["type"] = "object"  # as the service's subclass has it
    first = ("Input", "EngineOptions", "Tolerance")
    return f"{_LEAD}\n{Reference(schema, has_defaults=True, first=first).text()}"
