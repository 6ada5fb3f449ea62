"""Code, IR and logs as HTML, in the few colours of the stylesheet."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import ClassVar, Literal

from markupsafe import Markup, escape
from pygments.lexer import Lexer, RegexLexer
from pygments.lexers.python import PythonLexer
from pygments.token import (
    Comment,
    Generic,
    Keyword,
    Name,
    Number,
    String,
    Text,
    _TokenType,
    is_token_subtype,
)

Language = Literal["python", "ir", "log"]

_CLASSES = {
    Comment: "comment",
    Keyword: "keyword",
    String: "string",
    Number: "number",
    Name.Function: "call",
    Name.Class: "call",
    Name.Variable: "value",
    Generic.Error: "error",
    Generic.Strong: "warning",
}


class _IrLexer(RegexLexer):
    """TorchScript's graphs and ONNX's, which are written much alike."""

    tokens: ClassVar = {
        "root": [
            (r"#.*", Comment),
            (r'%"[^"\n]*"|%[\w.]+', Name.Variable),
            (r""""[^"\n]*"|'[^'\n]*'""", String),
            (r"(?:\w[\w.]{0,99})?::\w+", Name.Function),
            (r"(?:graph|return|block\d+|inputs|outputs|initializers)\b", Keyword),
            (r"\d+(?:\.\d*)?(?:e[-+]?\d+)?", Number),
            (r"\w+|\s+|.", Text),
        ]
    }


class _LogLexer(RegexLexer):
    tokens: ClassVar = {
        "root": [
            (r"(?i).*(?:error\b|\[E\]|^Traceback).*\n", Generic.Error),
            (r"(?i).*(?:warning\b|\[W\]).*\n", Generic.Strong),
            (r".*\n", Text),
        ]
    }


_LEXERS: dict[Language, Lexer] = {
    "python": PythonLexer(stripnl=False),
    "ir": _IrLexer(stripnl=False),
    "log": _LogLexer(stripnl=False),
}


def language_of(dump: str) -> Language:
    return "python" if dump.endswith(".py") or dump == "program.txt" else "ir"


def highlighted_lines(lines: Sequence[str], language: Language) -> list[Markup]:
    done, line = [], list[str]()
    # `get_tokens` would make each carriage return a new line.
    text = "".join(f"{each}\n" for each in lines)
    for _, token, value in _LEXERS[language].get_tokens_unprocessed(text):
        name = _class_of(token)
        for index, part in enumerate(value.split("\n")):
            if index:
                done.append(Markup("".join(line)))
                line.clear()
            safe = escape(part)
            line.append(f'<span class="t-{name}">{safe}</span>' if name and part else safe)
    return done


def highlighted(text: str, language: Language) -> Markup:
    return Markup("\n").join(highlighted_lines(text.split("\n"), language))


@cache
def _class_of(token: _TokenType) -> str | None:
    return next((name for kind, name in _CLASSES.items() if is_token_subtype(token, kind)), None)
