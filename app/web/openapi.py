"""The parts of the OpenAPI document that FastAPI cannot derive from the endpoints."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI

from app.web.problems import Problem

FILE = {"type": "string", "format": "binary"}


def multipart_body(
    fields: Mapping[str, Mapping[str, str]], required: Sequence[str] = ()
) -> dict[str, Any]:
    schema = {"type": "object", "properties": fields, "required": list(required)}
    return {
        "requestBody": {"required": True, "content": {"multipart/form-data": {"schema": schema}}}
    }


def reply_of(media_type: str, schema: Mapping[str, str]) -> dict[str, Any]:
    return {"content": {media_type: {"schema": schema}}}


def add_problem_schema(app: FastAPI) -> None:
    problem = Problem.model_json_schema(ref_template="#/components/schemas/{model}")
    app.openapi()["components"]["schemas"] |= problem.pop("$defs") | {"Problem": problem}
