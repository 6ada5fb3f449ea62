"""The parts of the OpenAPI document that FastAPI cannot derive from the endpoints."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

FILE = {"type": "string", "format": "binary"}
MODEL_FILE = FILE | {
    "description": "A TorchScript, `.pt2` or ONNX file, or a zip or tar of one or of a Hugging "
    "Face folder. The service tells which from its content."
}


def multipart_body(
    fields: Mapping[str, Mapping[str, str]], required: Sequence[str] = ()
) -> dict[str, Any]:
    schema = {"type": "object", "properties": fields, "required": list(required)}
    return {
        "requestBody": {"required": True, "content": {"multipart/form-data": {"schema": schema}}}
    }


def reply_of(media_type: str, schema: Mapping[str, str]) -> dict[str, Any]:
    return {"content": {media_type: {"schema": schema}}}


def add_schemas(app: FastAPI, *models: type[BaseModel]) -> None:
    """Adds the schemas of bodies that no endpoint's signature names."""
    schemas = app.openapi()["components"]["schemas"]
    for model in models:
        own = model.model_json_schema(ref_template="#/components/schemas/{model}")
        for name, schema in (own.pop("$defs", {}) | {model.__name__: own}).items():
            schemas.setdefault(name, schema)
