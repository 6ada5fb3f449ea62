from functools import partial

import pytest

from tests import checking


@pytest.fixture
def bench(tmp_path):
    return partial(checking.bench, folder=tmp_path)
