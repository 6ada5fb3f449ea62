import pytest

from modelkiln import Input, Report
from modelkiln.contracts.domain import ValueRange
from modelkiln.contracts.report import (
    Artifact,
    Attempt,
    Blocker,
    Call,
    Check,
    Divergence,
    Engine,
    Failure,
    Finding,
    Location,
    ModelInfo,
    Output,
    Parameter,
    Reproducer,
)
from modelkiln.verify.compare import applied

FILTER = Location(
    file="detector.py",
    line=41,
    module="head.filter",
    source="return boxes[scores > 0.7]",
    span=(7, 26),
    node="NonZero_2",
    calls=[
        Call(file="detector.py", line=112, source="kept = self.head(x)"),
        Call(file="detector.py", line=41, source="return boxes[scores > 0.7]"),
        Call(file="/env/lib/site-packages/torch/functional.py", line=9, library=True),
    ],
)


@pytest.fixture
def blocked():
    """Two blockers, of which the first has three places."""
    failure = Failure(
        code="data-dependent-shape",
        stage="build",
        cause="The number of rows depends on the data.",
        hints=["Keep a fixed number:\n    if ready:\n        best = scores.topk(100)"],
        op="aten::index",
        location=FILTER,
        detail="In node 2: no importer\n\tat parser.cpp",
        reproducer="reproducer.zip",
    )
    places = [
        FILTER,
        FILTER.model_copy(update={"module": "tail.filter", "node": None}),
        Location(file="nms.py", line=100, source="keep = order[mask]"),
    ]
    blockers = [
        failure.as_blocker("installed-tensorrt").model_copy(update={"locations": places}),
        Blocker(
            code="tensorrt-unsupported",
            stage="build",
            cause="TensorRT has no Det.",
            hints=["Move it out."],
            locations=[Location(node="Det_7")],
            limit_of="every-tensorrt",
        ),
    ]
    archived = Location(file="code/__torch__.py", line=8, source="if _0:", archived=True)
    return Report(
        inputs=[Input(name="image", shape=[1, 3], max_shape=[4, 3], low=0, high=1)],
        artifacts=[Artifact(name="model.onnx", bytes=2048, sha256="0" * 64)],
        warnings=[Finding(code="branch-not-tested", summary="Never true.", location=archived)],
        blockers=blockers,
        reproducer=Reproducer(nodes=2, real_weights=False, exhaustive=True),
        versions={"torch": "2.14.1"},
    ).failed(failure)


@pytest.fixture(scope="session")
def saying():
    """Makes a report with one text in every field that a model can fill."""

    def make(text):
        call = Call(file=text, line=1, source=text)
        place = Location(file=text, line=2, module=text, source=text, node=text, calls=[call])
        divergence = Divergence(
            shapes={text: [1]}, output=text, node=text, op=text, difference=text
        )
        failure = Failure(
            code="value-mismatch",
            stage="verify",
            cause=text,
            hints=[text, f"Write:\n    {text}"],
            op=text,
            location=place,
            detail=text,
            divergence=divergence,
        )
        model = ModelInfo(
            kind="onnx",
            producer=text,
            signature=[Parameter(name=text, type=text)],
            returns=text,
            parameters=0,
            operators={text: 1},
        )
        report = Report(
            model=model,
            inputs=[
                Input(name="x", shape=[1], values="indices", into="n").model_copy(
                    update={"name": text, "axes": [text], "into": text}
                )
            ],
            domain=[ValueRange(input=text, low=0, high=1, basis="spec")],
            outputs=[Output(name=text, dtype="float32")],
            engine=Engine(runtime="tensorrt", version=text, executed=False),
            attempts=[Attempt(round=1, route="lifter", optimized=True, lost=text)],
            checks=[Check(stage="verify", runner=text, tolerance=applied(None), trials=[])],
            warnings=[Finding(code="weak-check", summary=text, location=place)],
        )
        return report.with_stage("optimize", reason=text).failed(failure)

    return make
