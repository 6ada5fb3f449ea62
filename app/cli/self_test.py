"""`modelkiln self-test`: tests the GPU here, or saves the test as one file for another machine."""

from __future__ import annotations

import inspect
import re
import zipfile
from argparse import Namespace
from pathlib import Path

from app.cli.errors import WrongCall
from modelkiln.runners import self_test

_ROOT = Path(inspect.getfile(self_test)).parents[2]
_IMPORT = re.compile(r"^from (modelkiln[\w.]*) import (.+)", re.MULTILINE)
_MAIN = f"""import sys

if sys.version_info < (3, 10):
    sys.exit("The self-test needs Python 3.10 or later.")
from {self_test.__name__} import main

sys.exit(main())
"""


def run(options: Namespace) -> int:
    if options.save is None:
        place = ["--data-dir", str(options.data_dir)] if options.data_dir else []
        return self_test.main([*place, *["--json"] * options.json])
    try:
        _save(options.save)
    except OSError as error:
        raise WrongCall(f"cannot write {options.save}: {error.strerror}") from None
    print(f"Copy {options.save} to the machine, and run there: python3 {options.save.name}")
    return 0


def _save(file: Path) -> None:
    """The packages' own `__init__.py` are left empty, since the top one imports the converter."""
    modules = _needed_by(Path(inspect.getfile(self_test)), set())
    with zipfile.ZipFile(file, "x", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__main__.py", _MAIN)
        for package in sorted({_ROOT / "modelkiln", *(module.parent for module in modules)}):
            archive.writestr(str(package.relative_to(_ROOT) / "__init__.py"), "")
        for module in sorted(modules):
            archive.writestr(str(module.relative_to(_ROOT)), module.read_bytes())


def _needed_by(module: Path, found: set[Path]) -> set[Path]:
    found.add(module)
    for source, names in _IMPORT.findall(module.read_text()):
        path = _ROOT.joinpath(*source.split("."))
        paths = [path / name for name in names.split(", ")] if path.is_dir() else [path]
        for imported in {each.with_suffix(".py") for each in paths} - found:
            _needed_by(imported, found)
    return found
