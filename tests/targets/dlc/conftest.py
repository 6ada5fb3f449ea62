from importlib.util import find_spec

import pytest

from tests.conftest import missing


@pytest.fixture(scope="session")
def qnn():
    if not find_spec("onnxruntime_qnn"):
        missing("onnxruntime-qnn", 'pip install ".[dlc]"')
