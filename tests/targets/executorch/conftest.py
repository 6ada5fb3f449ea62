from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.conftest import missing


@pytest.fixture(scope="session")
def executorch():
    """Its folder. It is not imported, which is slow."""
    found = find_spec("executorch") or missing("ExecuTorch", 'pip install ".[executorch]"')
    return Path(next(iter(found.submodule_search_locations)))
