"""The JSON Schema of a report. Run as a module, it prints the text of docs/report.schema.json."""

from __future__ import annotations

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from modelkiln.contracts.report import Report


class _WithoutFieldTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def schema() -> dict[str, Any]:
    fields = Report.model_json_schema(mode="serialization", schema_generator=_WithoutFieldTitles)
    # Every field has a default, which would make `{}` a valid report. These have always been there.
    required = ["version", "status", "stages", "artifacts", "warnings", "failure"]
    return {"$schema": GenerateJsonSchema.schema_dialect, **fields, "required": required}


if __name__ == "__main__":
    print(json.dumps(schema(), indent=2))
