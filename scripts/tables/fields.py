"""Renders the JSON Schema of a pydantic model as Markdown, with a section for each model in it."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from scripts.tables.markdown import table

Schema = dict[str, Any]

_MOST_PATHS = 3
_NULL = {"type": "null"}
_LIMITS = {
    "minimum": "at least {:,}",
    "exclusiveMinimum": "above {:,}",
    "maximum": "at most {:,}",
    "maxItems": "up to {:,} items",
    "maxProperties": "up to {:,} keys",
    "maxLength": "up to {:,} characters",
    "pattern": "matching `{}`",
}


@dataclass(frozen=True)
class Reference:
    schema: Schema
    has_defaults: bool = False
    """Whether people write the object, and so need each field's default."""
    first: Sequence[str] = ()
    """The models that follow the root. Each is followed by those that it holds."""
    opaque: Collection[str] = ()
    """Models whose fields are not shown."""
    elsewhere: Mapping[str, str] = field(default_factory=dict)
    """For each model that another page describes, that page."""

    def text(self) -> str:
        paths: dict[str, list[str]] = defaultdict(list)
        for name, path in self._held(self.schema):
            paths[name].append(f"`{path}`")
        order = [
            name
            for start in self.first
            for name in (start, *(held for held, _ in self._held(self.schema["$defs"][start])))
        ]
        root = self.schema
        blocks = [f"## {root['title']}", root["description"], self._table(root)]
        for name in dict.fromkeys([*order, *paths]):
            model = self.schema["$defs"][name]
            blocks += [f"## {name}", model["description"], _found_at(paths[name])]
            if name not in self.opaque:
                blocks.append(self._table(model))
        return "\n\n".join(blocks)

    def _held(self, schema: Schema, path: str = "") -> Iterator[tuple[str, str]]:
        """Yields each model of this page that is inside `schema` with its path, depth first."""
        if (name := _model_name(schema)) and name not in self.elsewhere:
            yield name, path
            if name not in self.opaque:
                yield from self._held(self.schema["$defs"][name], path)
        for key, inner in schema.get("properties", {}).items():
            yield from self._held(inner, f"{path}.{key}".lstrip("."))
        for inner in schema.get("anyOf", ()):
            yield from self._held(inner, path)
        if "items" in schema:
            yield from self._held(schema["items"], f"{path}[]")

    def _table(self, model: Schema) -> str:
        rows = []
        for name, schema in model["properties"].items():
            default = [_default(schema, name in model.get("required", ()))] * self.has_defaults
            if default == ["unset"] and "anyOf" in schema:
                schema = schema | {"anyOf": [each for each in schema["anyOf"] if each != _NULL]}
            kind = "<br>".join(filter(None, (self._type(schema), ", ".join(_limits(schema)))))
            description = schema["description"].replace("\n- ", "<br>• ")
            rows.append([f"`{name}`", kind, *default, description])
        return table(["Field", "Type", *["Default"] * self.has_defaults, "Description"], rows)

    def _type(self, schema: Schema, ending: str = "") -> str:
        """Names a type in words. `ending` is "s" for the items of a list."""
        if name := _model_name(schema):
            return f"[{name}]({self.elsewhere.get(name, '')}#{name.lower()})"
        match schema:
            case {"anyOf": members}:
                return " or ".join(self._type(member, ending) for member in members)
            case {"enum": values}:
                return ", ".join(map(_literal, values))
            case {"const": value}:
                return _literal(value)
            case {"prefixItems": [item, _]}:
                return f"pair{ending} of {self._type(item, 's')}"
            case {"items": item}:
                return f"list{ending} of {self._type(item, 's')}"
            case {"additionalProperties": item}:
                return f"map{ending} of {self._type(item, 's')}"
        return f"{schema.get('type', 'JSON value')}{ending}"


def _found_at(paths: Sequence[str]) -> str:
    shortest = ", ".join(sorted(paths, key=len)[:_MOST_PATHS])
    return f"Found at {shortest}{' and elsewhere' * (len(paths) > _MOST_PATHS)}."


def _model_name(schema: Schema) -> str | None:
    name = str(schema.get("$ref", "")).rpartition("/")[2]
    return None if name in ("", "JsonValue") else name


def _limits(schema: Schema) -> Iterator[str]:
    if "prefixItems" in schema:
        return
    if "minimum" in schema and "maximum" in schema:
        yield f"{schema['minimum']:,} to {schema['maximum']:,}"
    else:
        yield from (words.format(schema[key]) for key, words in _LIMITS.items() if key in schema)
    for member in schema.get("anyOf", ()):
        yield from _limits(member)
    for key, each in (("items", "each"), ("additionalProperties", "each value")):
        if isinstance(schema.get(key), dict) and (inner := ", ".join(_limits(schema[key]))):
            yield f"{each} {inner.removeprefix('each ')}"


def _default(schema: Schema, is_required: bool) -> str:
    if "default" not in schema:
        return "required" if is_required else "empty"
    return "unset" if schema["default"] is None else _literal(schema["default"])


def _literal(value: object) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"
