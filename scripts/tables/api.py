"""The page of the HTTP API, from the OpenAPI document that the service serves."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from app.api import openapi_document
from app.metrics.endpoints import METRICS
from app.web.problems import MEANINGS
from app.web.specs import JobSpec
from modelkiln import Report
from scripts.tables.markdown import table

PAGE = "reference/api.md"
_Json = dict[str, Any]
_ELSEWHERE = {
    name: page
    for model, page in ((Report, "report.md"), (JobSpec, "spec.md"))
    for name in (model.__name__, *model.model_json_schema()["$defs"])
}


def text() -> str:
    document = openapi_document()
    schemas = {n: s for n, s in document["components"]["schemas"].items() if n not in _ELSEWHERE}
    metrics = [
        (f"`{name}`", metric.kind, _listed(metric.labels), metric.meaning)
        for name, metric in METRICS.items()
    ]
    parts = [
        "# The HTTP API",
        document["info"]["description"],
        "The service serves this reference at `/docs`, and as OpenAPI at `/openapi.json`, from "
        "which you can generate a client. A body is JSON unless its media type is given.",
        *(part for tag in document["tags"] for part in _routes(tag, document["paths"])),
        "## Errors",
        "The body of an error reply is a `Problem`.",
        table(["Status", "Meaning"], [(str(status), said) for status, said in MEANINGS.items()]),
        "## Events",
        *_object("EventData", schemas),
        "## Metrics",
        table(["Metric", "Type", "Labels", "Meaning"], metrics),
        "## Objects",
        *(
            part
            for name in sorted(schemas.keys() - {"EventData"})
            for part in _object(name, schemas)
        ),
    ]
    links = {name: f"#{name.lower()}" for name in schemas} | _ELSEWHERE
    page = "\n\n".join(filter(None, parts))
    return re.sub(f"`({'|'.join(links)})`", lambda name: f"[{name[0]}]({links[name[1]]})", page)


def _routes(tag: _Json, paths: _Json) -> Iterator[str]:
    yield from (f"## Routes for {tag['name']}", tag["description"])
    for path, methods in paths.items():
        for method, route in methods.items():
            if tag["name"] in route["tags"]:
                yield from (f"### {method.upper()} {path}", route["description"], *_route(route))


def _route(route: _Json) -> Iterator[str]:
    rows = [
        (
            f"`{p['name']}`",
            p["in"],
            _type(p["schema"]).removesuffix(" or null"),
            _meaning(p | p["schema"]),
        )
        for p in route.get("parameters", ())
        if p["in"] != "path"
    ]
    bodies = route.get("requestBody", {}).get("content", {})
    for body in bodies.values():
        fields = body["schema"].get("properties", {})
        rows += [(f"`{name}`", "form", _type(f), _meaning(f)) for name, f in fields.items()]
    if rows:
        yield table(["Parameter", "In", "Type", "Meaning"], rows)
    status, reply = min(route["responses"].items())
    takes = f"Request body: {_content(bodies)}. " if bodies else ""
    yield f"{takes}Reply ({status}): {_content(reply.get('content', {})) or 'no body'}."


def _content(content: _Json) -> str:
    return " or ".join(
        _type(body["schema"]) if media_type == "application/json" else f"`{media_type}`"
        for media_type, body in content.items()
    )


def _object(name: str, schemas: _Json) -> Iterator[str]:
    """Fields that another object has too, and those that need no description, are only named."""
    schema, fields = schemas[name], dict(schemas[name]["properties"])
    yield from (f"### {name}", schema.get("description", ""))
    for other in schemas:
        shared = schemas[other]["properties"]
        if len(shared) > 2 and shared.items() < fields.items():
            yield f"It has the fields of `{other}`, and these."
            fields = {key: field for key, field in fields.items() if key not in shared}
    required = schema.get("required", ()) if schema.get("additionalProperties") is False else ()
    rows = [
        (f"`{key}`", _type(field) + " (required)" * (key in required), _meaning(field))
        for key, field in fields.items()
        if "description" in field or "`" in _type(field)
    ]
    if rows:
        yield table(["Field", "Type", "Meaning"], rows)
    if plain := [key for key in fields if all(row[0] != f"`{key}`" for row in rows)]:
        yield f"It {'also ' * bool(rows)}has {' and '.join(_listed(plain).rsplit(', ', 1))}."


def _meaning(field: _Json) -> str:
    said: str = field.get("description", "")
    if default := field.get("default"):
        said += f" Default: `{default if isinstance(default, str) else json.dumps(default)}`."
    return said


def _type(schema: _Json) -> str:
    if "$ref" in schema:
        return f"`{schema['$ref'].rpartition('/')[2]}`"
    if "anyOf" in schema:
        return " or ".join(map(_type, schema["anyOf"]))
    if "enum" in schema:
        return _listed(schema["enum"])
    if "items" in schema:
        return f"list of {_type(schema['items'])}"
    kind: str = schema.get("type", "any")
    return {"binary": "file", "date-time": "time"}.get(schema.get("format", ""), kind)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
