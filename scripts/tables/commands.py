"""The page of commands, from the parsers of `modelkiln` and `modelkiln-client`."""

import re
from argparse import Action, ArgumentParser, _HelpAction, _SubParsersAction
from collections.abc import Iterator

from modelkiln_client import arguments as client

from app.cli import arguments
from scripts.tables.markdown import table

PAGE = "reference/commands.md"
_EXIT_STATUS = re.compile(r"^  (\d[\d, ]*?)  +(.+(?:\n   .+)*)", re.MULTILINE)


def text() -> str:
    start = "# Commands\n\nEach command prints its part of this page with `--help`."
    return "\n\n".join([start, *_sections(arguments.parser()), *_sections(client.parser())])


def _sections(parser: ArgumentParser) -> Iterator[str]:
    assert parser.description, f"{parser.prog} has no description"
    groups = [action for action in parser._actions if isinstance(action, _SubParsersAction)]
    actions = [a for a in parser._actions if not isinstance(a, _HelpAction | _SubParsersAction)]
    yield f"{'#' * (len(parser.prog.split()) + 1)} {parser.prog}"
    if not groups:
        yield f"```text\n{' '.join([parser.prog, *_usage(actions)])}\n```"
    yield parser.description
    for group in groups:
        summaries = {f"{parser.prog} {a.dest}": _help(a) for a in group._choices_actions}
        rows = [(f"[`{p}`](#{p.replace(' ', '-')})", said) for p, said in summaries.items()]
        yield table(["Command", "Purpose"], rows)
    if actions:
        yield table(["Argument", "Meaning"], [(f"`{_form(a)}`", _help(a)) for a in actions])
    if statuses := _EXIT_STATUS.findall(parser.epilog or ""):
        yield table(["Exit status", "Meaning"], statuses)
    for group in groups:
        for command in group.choices.values():
            yield from _sections(command)


def _usage(actions: list[Action]) -> Iterator[str]:
    yield from (f"[{_form(action)}]" for action in actions if action.nargs == "?")
    yield from (_form(action) for action in actions if action.required)
    if any(action.option_strings and not action.required for action in actions):
        yield "[FLAG]..."


def _form(action: Action) -> str:
    value = [] if action.nargs == 0 else [str(action.metavar or action.dest.upper())]
    return " ".join([*action.option_strings, *value])


def _help(action: Action) -> str:
    assert action.help, f"{action.dest} has no help"
    said = action.help % {"default": action.default}
    return f"{said[0].upper()}{said[1:]}."
