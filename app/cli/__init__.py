"""The `modelkiln` command."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence

from app.cli.arguments import parser
from app.cli.errors import WrongCall

WRONG_CALL = 2
INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    # Each command imports only what it needs: `convert` has no use for a web server.
    command = importlib.import_module(f"app.cli.{options.command.replace('-', '_')}")
    from app.settings import SettingsError
    from modelkiln.contracts.parsing import SpecError
    from modelkiln.render.lines import printable

    try:
        return int(command.run(options))
    except (WrongCall, SettingsError, SpecError) as error:
        said = "\n".join(map(printable, str(error).split("\n")))
        print(f"modelkiln {options.command}: error: {said}", file=sys.stderr)
        return WRONG_CALL
    except KeyboardInterrupt:
        return INTERRUPTED
