"""Generated programs, held against torch's interpreter. `verdict` fails on a wrong graph."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings

from tests.figures import claimed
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


def test_no_program_gets_a_wrong_graph_and_most_get_one():
    assert tally(20, "float32", 0)["agrees"] >= 14


@pytest.mark.long
def test_as_many_of_a_thousand_programs_get_a_graph_as_the_manual_says():
    verdicts = tally(500, "float32", 2) + tally(500, "int64", 3)
    assert verdicts["agrees"] >= claimed("generated programs", "Converted")
