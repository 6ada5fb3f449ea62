"""The repairs on values that noise lacks. tests/long has every case."""

import pytest

from tests import lowered
from tests.lowered_cases import CASES


@pytest.mark.parametrize(
    ("name", "odd"),
    [
        ("sorted rows", "masked"),
        ("distinct", "masked"),
        ("suppression", "masked"),
        ("scatter by add", "nan"),
        ("antialiased resize", "infinite"),
        ("dilated max pooling", "masked"),
        ("products of 64 bits", "finite"),
    ],
)
def test_a_repair_keeps_the_meaning(name, odd):
    assert lowered.assert_repairs_equal(CASES[name], odd)
