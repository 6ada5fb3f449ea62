"""The reference pages and the OpenAPI document are made of the models' descriptions."""

import pytest

from modelkiln.contracts import releases
from modelkiln.contracts.engine_options import EngineOptions
from modelkiln.contracts.report import Report
from modelkiln.contracts.spec import Accuracy, Spec
from modelkiln.verify import tally
from modelkiln.verify.compare import applied


@pytest.mark.parametrize("root", [Spec, Report])
def test_every_model_and_field_is_described(root):
    schema = root.model_json_schema()
    models = {root.__name__: schema, **schema["$defs"]}
    models.pop("JsonValue", None)
    assert [name for name, model in models.items() if "description" not in model] == []
    assert [
        f"{name}.{field}"
        for name, model in models.items()
        for field, about in model["properties"].items()
        if "description" not in about
    ] == []


@pytest.mark.parametrize(
    "options",
    [
        {"optimization_level": 1},
        {"version_compatible": True},
        {"hardware_compatibility": "ampere_plus"},
        {"hardware_compatibility": "same_compute_capability"},
        {"profiles": [["x:1"], ["x:2"]]},
        {"strip_weights": True},
        {"weight_streaming": True},
    ],
)
def test_an_option_names_the_release_that_it_needs(options):
    field, why = releases.lacking_option(releases.Release(8, 2), EngineOptions(**options))
    assert why.split()[-3] in EngineOptions.model_fields[field].description


@pytest.mark.parametrize(
    ("model", "field", "figures"),
    [
        (Accuracy, "error", [tally.ERROR]),
        (Accuracy, "cosine", [tally.COSINE]),
        (Accuracy, "top1", [tally.EQUAL_INTEGERS]),
        (Accuracy, "boxes", [tally.BOXES]),
        (Spec, "precision", [releases.BF16_SINCE, releases.FP8_SINCE]),
        *(
            (Spec, "tolerance", [default.rtol, default.atol_of_max])
            for default in (applied(None, precision) for precision in ("fp32", "fp16", "bf16"))
        ),
    ],
)
def test_a_description_has_the_figures_that_the_code_uses(model, field, figures):
    words = [word.rstrip(".,") for word in model.model_fields[field].description.split()]
    assert [figure for figure in figures if str(figure) not in words] == []
