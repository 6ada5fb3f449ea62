"""Puts text into Markdown so that it stays text.

Backslashes would not do: a tracker finds @mentions, #references and addresses after it has parsed
them away. It leaves only code alone, so every word that is not plainly a word becomes code.
"""

from __future__ import annotations

import re

from modelkiln.render.lines import printable

_TOKEN = re.compile(
    r"(?P<opening>\(?)`(?P<quoted>[^`]+)`(?P<closing>[).,;:]*)(?!\S)"
    r"|(?:\[[^\[\]]{0,80}\]|\S)+"
)
_WORD = r"(?!(?i:gh)-\d)[^\W_]+(?:['_-][^\W_]+)*"
_NUMBER = r"-?[0-9]+(?:[.,][0-9]+)*(?:e[+-]?[0-9]+)?%?"
_PLAIN = re.compile(rf"""[("']*(?:{_WORD}|{_NUMBER})[)"'.,;:?!]*""")


def prose(text: str) -> str:
    """One line, to follow other text: at the start of a line, `1.` would begin a list."""
    return _TOKEN.sub(_token, printable(text).strip())


def code(text: str) -> str:
    text = printable(text)
    ticks = "`" * (_longest_run(text) + 1)
    pad = " " if not text or text != text.strip("` ") else ""
    return f"{ticks}{pad}{text}{pad}{ticks}"


def block(text: str, language: str = "text") -> str:
    lines = re.split(r"\r?\n", text.strip("\n"))
    body = "\n".join(printable(line.expandtabs(4)) for line in lines)
    fence = "`" * max(_longest_run(body) + 1, 3)
    return f"{fence}{language}\n{body}\n{fence}"


def _token(match: re.Match[str]) -> str:
    if match["quoted"]:
        return f"{match['opening']}{code(match['quoted'])}{match['closing']}"
    word = match[0]
    if _PLAIN.fullmatch(word):
        return word
    # The sentence's own punctuation stays outside.
    start, end = 0, len(word.rstrip(".,;:")) or len(word)
    unclosed = word.count("(") - word.count(")")
    if end > 1 and unclosed > 0 and word[0] == "(":
        start += 1
    elif end > 1 and unclosed < 0 and word[end - 1] == ")":
        end -= 1
    return f"{word[:start]}{code(word[start:end])}{word[end:]}"


def _longest_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
