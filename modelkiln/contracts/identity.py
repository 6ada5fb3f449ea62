"""Digests of all that decides a result besides the upload, so that one can be used again."""

from __future__ import annotations

import hashlib
import json
import sys
from contextlib import suppress
from functools import cache, lru_cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from modelkiln.contracts.spec import Spec
from modelkiln.contracts.targets import TARGET_FACTS

_LIBRARIES = (
    *("ml-dtypes", "numpy", "onnx", "onnx-ir", "onnxruntime", "onnxscript", "torch", "torchvision"),
    "transformers",
    *(package for facts in TARGET_FACTS.values() for package in facts.packages),
)
_NOT_OF_THE_RESULT = {"cache", "callback", "labels", "name", "pool"}


def digest(*parts: object) -> str:
    """Keys are not sorted: a model may go through a dict of `constants` in its order."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def of_spec(spec: Spec) -> str:
    """A field that is left out counts as its default."""
    return digest(spec.model_dump(exclude=_NOT_OF_THE_RESULT))


@cache
def of_installation() -> str:
    """Our code counts by its text, since a checkout changes with no new version."""
    versions = {}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    for prefix in filter(None, (facts.module_prefix for facts in TARGET_FACTS.values())):
        versions[prefix] = _of_modules(prefix)
    code = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        code.update(file.read_bytes())
    return digest(versions, code.hexdigest())


def _of_modules(prefix: str) -> str:
    """A wheel's folder is named for its version, and JetPack's package states it in its text."""
    found = [path for root in sys.path if root for path in sorted(Path(root).glob(f"{prefix}*"))]
    return digest([(path.name, of_file(path / "__init__.py")) for path in found])


def of_file(path: Path) -> str | None:
    try:
        found = path.stat()
        return _content(path, (found.st_ino, found.st_size, found.st_ctime_ns))
    except OSError:
        return None


@lru_cache(256)
def _content(path: Path, _stamp: object) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
