"""The page of the Python interfaces, from their signatures and docstrings."""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass

import modelkiln_client

from modelkiln import Converter
from scripts.tables.markdown import table

PAGE = "reference/client.md"
_HEADINGS = {"Args": "Argument", "Attributes": "Attribute", "Raises": "Raises"}
_FUNCTIONS = ("convert", "submit", "wait", "events", "download")
_SECTION = re.compile(r"^(Args|Attributes|Raises|Returns):\n((?: {4}.+\n?)+)", re.MULTILINE)


def text() -> str:
    public = [getattr(modelkiln_client, name) for name in modelkiln_client.__all__]
    assert {item.__name__ for item in public if inspect.isfunction(item)} == set(_FUNCTIONS)
    classes = [item for item in public if inspect.isclass(item)]
    errors = [kind for kind in classes if issubclass(kind, Exception)]
    values = [kind for kind in classes if is_dataclass(kind)]
    rows = [
        (f"`{e.__name__}`", ", ".join(f"`{base.__name__}`" for base in e.__bases__), _doc(e))
        for e in errors
    ]
    parts = [
        "# The Python client and library",
        "The client talks to a service, and [the library](#the-library) converts without one. "
        "Both take a [spec](spec.md) and give a [report](report.md).",
        "## The client",
        _doc(modelkiln_client),
        *(p for name in _FUNCTIONS for p in _function(name, getattr(modelkiln_client, name))),
        *_class(modelkiln_client.Client, left_out=_FUNCTIONS),
        *(f"### {kind.__name__}\n\n{_doc(kind)}" for kind in values),
        "### Errors",
        table(["Error", "Base classes", "Meaning"], rows),
        "## The library",
        *_class(Converter),
    ]
    return "\n\n".join(parts)


def _class(kind: type, left_out: tuple[str, ...] = ()) -> Iterator[str]:
    start = vars(kind)["__init__"]
    yield from (f"### {kind.__name__}", _signature(start).replace("def __init__", kind.__name__))
    yield from (_doc(item) for item in (kind, start) if item.__doc__)
    for name, member in vars(kind).items():
        is_public = inspect.isfunction(member) and not name.startswith("_")
        if is_public and member.__doc__ and name not in left_out:
            yield from _function(f"{kind.__name__}.{name}", member)


def _function(name: str, function: Callable[..., object]) -> tuple[str, ...]:
    return f"### {name}", _signature(function).replace("def ", "", 1), _doc(function)


def _signature(function: Callable[..., object]) -> str:
    """As the source has it, since a default's `repr` may hold an address."""
    source = textwrap.dedent(inspect.getsource(function))
    [node] = ast.parse(source).body
    assert isinstance(node, ast.FunctionDef)
    header = "\n".join(source.splitlines()[node.lineno - 1 : node.body[0].lineno - 1])
    header = re.sub(r"(\n +self,(?=\n)|\bself\b(, )?)", "", header, count=1)
    return f"```text\n{header.removesuffix(':').removesuffix(' -> None')}\n```"


def _doc(item: object) -> str:
    """The docstring, with its lists of arguments, attributes and errors as tables."""

    def converted(section: re.Match[str]) -> str:
        title, body = section.groups()
        if title == "Returns":
            return f"**Returns:** {' '.join(body.split())}\n"
        entries = re.findall(r"^ {4}(\w+): (.+(?:\n {8}.+)*)", body, re.MULTILINE)
        if title == "Attributes":
            entries += [(n, _doc(p)) for n, p in vars(item).items() if isinstance(p, property)]
        rows = [(f"`{name}`", said) for name, said in entries]
        return table([_HEADINGS[title], "Meaning"], rows) + "\n"

    return _SECTION.sub(converted, inspect.getdoc(item) or "").strip()
