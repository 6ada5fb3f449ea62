"""A spec as the fields of a form, and back. Fields are named as the spec's errors name them."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any, Self, get_args

from app.dashboard import formats
from app.dashboard.forms import WHOLE, Form
from app.dashboard.spec_words import in_form_words
from app.storage.tables import DEFAULT_POOL
from modelkiln.contracts.parsing import validate_spec
from modelkiln.contracts.report import Parameter
from modelkiln.contracts.spec import Accuracy, BundleName, Spec, Tolerance

_SHAPES = ("shape", "min_shape", "max_shape", "multiple_of")
_COLUMNS = {
    "inputs": ("name", *_SHAPES, "dtype", "low", "high", "axes", "values", "into"),
    "axes": ("key", "value"),
    "constants": ("key", "value"),
    "labels": ("key", "value"),
}
_TEXTS = ("name", "method", "target", "precision", "repairs", "state", "pool")
_SINGLES = (
    *_TEXTS,
    "tensorrt_release",
    "opset",
    "pad_to",
    "output_names",
    "require_validation",
    "component",
)
_SECTIONS = {"tolerance": tuple(Tolerance.model_fields), "accuracy": tuple(Accuracy.model_fields)}
_NESTED = [f"{section}.{key}" for section, keys in _SECTIONS.items() for key in keys]
_BUNDLES = {f"bundles.{name}": name for name in get_args(BundleName)}
_SHOWN = {*_COLUMNS, *_SINGLES, *_SECTIONS, "bundles", "cache"}
_OWN = ("again", "more", "once")
"""`again` is the opposite of `cache`, and `more` has the settings that have no field."""
_CELL = re.compile(r"(inputs|axes|constants|labels)\[(\d{1,4})\]\.(\w+)")
_BETWEEN_AXES = re.compile(r",(?![^()]{0,256}\))")  # an ONNX file may bring `min(a, b)`
_DEFAULTS = Spec().model_dump(include=set(_TEXTS)) | {"pool": DEFAULT_POOL}

Row = dict[str, str]


@dataclass(frozen=True)
class Offered:
    """The inputs that the model's file put into the form, as against those that the user gave."""

    rows: Sequence[Row] = ()
    fixes_free_axes: bool = False
    came_from_samples: bool = False

    def stands_for(self, rows: Sequence[Row], has_samples: bool) -> bool:
        """Whether the rows say nothing that a job would not find by itself."""
        if not has_samples:  # such a job is then warned of those axes, as by the API
            return self.fixes_free_axes and rows == self.rows
        has_range = any(row["min_shape"] or row["max_shape"] for row in rows)
        if rows == self.rows and (self.came_from_samples or not has_range):
            return True
        return all(
            not text or (text == own.get(column) and column in ("name", "dtype"))
            for row, own in zip(rows, chain(self.rows, repeat({})), strict=False)
            for column, text in row.items()
        )


@dataclass
class SpecForm(Form):
    rows: dict[str, list[Row]] = field(default_factory=dict)

    @classmethod
    def of(cls, spec: Mapping[str, Any]) -> Self:
        """`spec` may be a suggestion, with null for what is not known."""
        values = {name: str(spec.get(name) or _DEFAULTS.get(name) or "") for name in _SINGLES}
        values["output_names"] = "\n".join(spec.get("output_names") or ())
        for name in _NESTED:
            section, _, key = name.partition(".")
            values[name] = _shown((spec.get(section) or {}).get(key))
        for name, bundle in _BUNDLES.items():
            values[name] = "on" if bundle in spec.get("bundles", ()) else ""
        more = {name: value for name, value in spec.items() if name not in _SHOWN}
        values["more"] = json.dumps(more, ensure_ascii=False) if more else ""
        values["again"] = "" if spec.get("cache", True) else "on"
        constants, labels = spec.get("constants", {}), spec.get("labels", {})
        rows = {
            "inputs": [_input_row(item) for item in spec.get("inputs") or ()],
            "axes": [{"key": k, "value": _range_text(v)} for k, v in spec.get("axes", {}).items()],
            "constants": [{"key": k, "value": _constant_text(v)} for k, v in constants.items()],
            "labels": [{"key": key, "value": value} for key, value in labels.items()],
        }
        return cls(values, rows=rows)

    @classmethod
    def typed(cls, fields: Mapping[str, str]) -> Self:
        texts = {name: value.strip() for name, value in fields.items()}
        numbered: dict[str, dict[int, Row]] = {table: {} for table in _COLUMNS}
        for name, text in texts.items():
            if (cell := _CELL.fullmatch(name)) and cell[3] in _COLUMNS[cell[1]]:
                numbered[cell[1]].setdefault(int(cell[2]), _blank(cell[1]))[cell[3]] = text
        rows = {table: [found[i] for i in sorted(found)] for table, found in numbered.items()}
        names = (*_SINGLES, *_NESTED, *_BUNDLES, *_OWN)
        return cls({name: texts.get(name, "") for name in names}, rows=rows)

    def shown(self, name: str) -> str:
        cell = _CELL.fullmatch(name)
        return self.rows[cell[1]][int(cell[2])][cell[3]] if cell else super().shown(name)

    def offer_arguments(self, signature: Iterable[Parameter]) -> None:
        """Adds an empty constant for each argument that the form does not yet name."""
        named = {row["key"] for row in self.rows["constants"]}
        named |= {row["name"].partition(".")[0] for row in self.rows["inputs"]}
        for parameter in signature:
            if parameter.name not in named and "Tensor" not in parameter.type:
                self.rows["constants"].append({"key": parameter.name, "value": ""})

    def offer_axes(self, defaults: Mapping[str, Sequence[int]]) -> None:
        """Adds an empty range for each axis, which shows the default that then holds."""
        self.rows["axes"] += [
            {"key": name, "value": "", "default": _range_text(sizes)}
            for name, sizes in defaults.items()
        ]

    def edit(self, action: str) -> str | None:
        """Does `add:TABLE` or `remove:TABLE:INDEX`, and gives the field to go to."""
        match action.split(":"):
            case ["add", table] if table in _COLUMNS:
                self.rows[table].append(_blank(table))
                return f"{table}[{len(self.rows[table]) - 1}].{_COLUMNS[table][0]}"
            case ["remove", table, index] if table in _COLUMNS:
                self.rows[table] = [r for i, r in enumerate(self.rows[table]) if str(i) != index]
                return f"add:{table}"
        return None

    def spec(self, offered: Offered, *, has_samples: bool) -> Spec | None:
        """Gives None if there are errors, and adds them to `errors`."""
        more: dict[str, Any] = {}
        with self.checked([], "more"):
            more = self.document("more", _SHOWN)
        if more.pop("callback", None):
            self.errors["more"] = "only the API takes a callback. Create a subscription instead"
        with self.checked([], "more"):
            spec = validate_spec(self._fields(offered, has_samples) | more)
            return None if self.errors else spec
        return None

    def _fields(self, offered: Offered, has_samples: bool) -> dict[str, Any]:
        values, inputs = self.values, self.rows["inputs"]
        constants = self._pairs("constants")
        fields: dict[str, Any] = {
            "inputs": None
            if offered.stands_for(inputs, has_samples)
            else [self._input(index, row, has_samples) for index, row in enumerate(inputs)],
            "axes": {key: text for key, text in self._pairs("axes").items() if text},
            "component": values["component"],
            "constants": {key: _value(text) for key, text in constants.items() if text},
            **{name: values[name] for name in _TEXTS if values[name] != _DEFAULTS[name]},
            "labels": self._pairs("labels"),
            **{
                section: {key: text for key in keys if (text := values[f"{section}.{key}"])}
                for section, keys in _SECTIONS.items()
            },
            "bundles": [bundle for name, bundle in _BUNDLES.items() if values[name]],
            "tensorrt_release": values["tensorrt_release"],
            "opset": values["opset"],
            "pad_to": values["pad_to"],
            "require_validation": bool(values["require_validation"]),
            "output_names": [n.strip() for n in values["output_names"].splitlines() if n.strip()],
        }
        given = {name: value for name, value in fields.items() if value}
        return given | ({"cache": False} if values["again"] else {})

    def _input(self, index: int, row: Row, has_samples: bool) -> dict[str, Any]:
        fields: dict[str, Any] = {name: text for name, text in row.items() if text}
        if not row["shape"]:
            self.errors[f"inputs[{index}].shape"] = "give the usual shape, such as 1x3x224x224" + (
                ". Samples give the shapes only if you leave the inputs as they were offered"
                if has_samples
                else ""
            )
        if row["axes"]:
            names = [name.strip() for name in _BETWEEN_AXES.split(row["axes"])]
            fields["axes"] = [None if name in ("", "-") else name for name in names]
        return fields

    def _pairs(self, table: str) -> dict[str, str]:
        pairs: dict[str, str] = {}
        for index, row in enumerate(self.rows[table]):
            if row["key"] in pairs:
                self.errors[f"{table}[{index}].key"] = "is given twice"
            elif row["key"]:
                pairs[row["key"]] = row["value"]
            elif row["value"]:
                self.errors[f"{table}[{index}].key"] = "is required"
        return pairs

    def _placed(
        self, path: str, message: str, fields: Collection[str], otherwise: str
    ) -> tuple[str, str]:
        """Lays an error at the field that holds its value."""
        table, _, key = path.partition(".")
        head, worded = table.partition("[")[0], in_form_words(message)
        if head not in _SHOWN:
            is_typed = head == "more" or head in Spec.model_fields or self.values["more"]
            return super()._placed(path, message, fields, otherwise if is_typed else WHOLE)
        if table in ("axes", "constants", "labels"):
            for index, row in enumerate(self.rows[table]):
                if row["key"] in (key, key.rpartition("[")[0] or key):
                    return f"{table}[{index}].value", worded
        if path == "accuracy":
            return next(n for n in _NESTED if n.startswith("accuracy") and self.values[n]), worded
        if (cell := _CELL.match(path)) is None:
            return path if path in self.values else head, worded
        if cell[3] in _SHAPES and "?" in self.shown(cell[0]):
            worded = "put a size in place of each ?"
        return cell[0], worded


def _blank(table: str) -> Row:
    return dict.fromkeys(_COLUMNS[table], "")


def _input_row(item: Mapping[str, Any]) -> Row:
    row = {name: _shown(item.get(name)) for name in _COLUMNS["inputs"]}
    if item.get("shape") is None:  # then its type was only guessed too
        row["dtype"] = ""
    row |= {name: formats.shape(item[name]) for name in _SHAPES if item.get(name) is not None}
    axes: Sequence[str | None] = item.get("axes") or ()
    return row | {"axes": ", ".join(name or "-" for name in axes)}


def _range_text(sizes: Sequence[int]) -> str:
    return ":".join(map(str, sizes))


def _shown(value: object) -> str:
    return "" if value is None else str(value)


def _value(text: str) -> Any:
    """A number, a list and so on if it reads as one, and else the text itself."""
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            # The way through JSON makes tuples lists, and refuses what a spec cannot hold.
            return json.loads(
                json.dumps(read(text), allow_nan=False, ensure_ascii=False).encode().decode()
            )
    return text


def _constant_text(value: object) -> str:
    plain = isinstance(value, str) and value.isprintable() and value == value.strip()
    if plain and value and _value(str(value)) == value:
        return str(value)
    return json.dumps(value, ensure_ascii=False)
