import json

import pytest

from modelkiln.contracts.parsing import SpecError
from modelkiln.contracts.spec import StoredSpec
from tests.spec_text import parse_spec

MANY = 5000
X = {"name": "x", "shape": [1]}


def refusal(fields):
    with pytest.raises(SpecError) as raised:
        parse_spec(json.dumps(fields))
    return raised.value


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"output_names": [1] * MANY}, "output_names"),
        ({"labels": dict.fromkeys(range(MANY), 1)}, "labels"),
        ({"inputs": [X | {"axes": [1] * MANY}]}, "inputs[0].axes[0]"),
        ({"inputs": [X | {"shape": [[]] * 32}]}, "inputs[0].shape[0]"),
        ({"engine": {"profiles": [[{}] * MANY]}}, "engine.profiles[0]"),
        ({"engine": {"profiles": [[X | {"q": 1}] * 1000]}}, "engine.profiles[0][0].q"),
        ({"constants": {"table": [[0] * 400] * 400}}, "constants"),
    ],
)
def test_a_long_bad_list_is_one_error(fields, field):
    assert [error.field for error in refusal(fields).errors] == [field]


def test_errors_are_few_and_short():
    many = refusal({"inputs": [{}] * 1000})
    assert (len(many.errors), str(many).endswith("; and more fields")) == (20, True)
    assert len(str(refusal({"inputs": [X | {"dtype": "*" * MANY}], "k" * MANY: 1}))) < 1300
    assert len(str(refusal({"inputs": [X | {"low": 10**4000, "dtype": "int8"}]}))) < 1300


def test_a_spec_that_was_stored_may_be_past_the_limits():
    names = [f"y{number}" for number in range(MANY)]
    profile = [X | {"name": name} for name in names[:1100]]
    fields = {
        "output_names": names,
        "constants": {"table": [0] * 100_001},
        "engine": {"profiles": [profile]},
    }
    assert len(refusal(fields).errors) == 3
    assert StoredSpec.model_validate(fields).output_names == names
