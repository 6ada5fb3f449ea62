"""Generated programs, held against torch's interpreter. `verdict` fails on a wrong graph."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings

from tests.programs import programs, verdict


def tally(count, dtype, number):
    verdicts = Counter()

    @seed(number)
    @settings(max_examples=count, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(programs())
    def run(text):
        verdicts[verdict(text, dtype)] += 1

    run()
    print(dict(verdicts))
    return verdicts


@pytest.mark.parametrize(
    ("count", "dtype", "number"),
    [
        (20, "float32", 0),
        (20, "int64", 1),
        pytest.param(500, "float32", 2, marks=pytest.mark.long),
        pytest.param(500, "int64", 3, marks=pytest.mark.long),
    ],
)
def test_no_program_gets_a_wrong_graph_and_most_get_one(count, dtype, number):
    assert tally(count, dtype, number)["agrees"] >= 0.7 * count
