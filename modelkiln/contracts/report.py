"""What a job found and made."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Literal, get_args

from pydantic import Field, JsonValue

from modelkiln.contracts.dlc import Dlc
from modelkiln.contracts.domain import ValueRange
from modelkiln.contracts.fusion import Fusion
from modelkiln.contracts.inputs import Input
from modelkiln.contracts.measurements import Measurements
from modelkiln.contracts.places import Call as Call
from modelkiln.contracts.places import Frozen as Frozen
from modelkiln.contracts.places import Location as Location
from modelkiln.contracts.plugins import Plugin
from modelkiln.contracts.precision import AccuracyResult, Lowering
from modelkiln.contracts.pte import Pte
from modelkiln.contracts.recipe import Recipe
from modelkiln.contracts.releases import AskedRelease

StageName = Literal["inspect", "export", "optimize", "verify", "build", "validate"]
StageStatus = Literal["succeeded", "failed", "skipped"]
ModelKind = Literal["torchscript", "onnx", "pt2", "huggingface"]
LimitOf = Literal["every-tensorrt", "installed-tensorrt", "unknown"]

STAGES: tuple[StageName, ...] = get_args(StageName)
NOT_REACHED = "The job ended before this stage."
AGAINST_ONNX = " (against model.onnx)"
"""Ends the `runner` of a check whose wanted results are that file's, and not the model's."""


class Finding(Frozen):
    """A warning."""

    code: str
    summary: str
    location: Location = Location()


class Latency(Frozen):
    """The median time of a run at the first profile's usual shape, without a repair and with it."""

    shapes: dict[str, list[int]]
    without_ms: float = Field(description="Of an engine that lost for want of it.")
    with_ms: float


class Repair(Finding):
    """A change to one step of the model, which the target refused or built wrongly."""

    op: str | None = None
    count: int = Field(1, description="How many nodes of that step were rewritten.")
    exact: bool = Field(True, description="False if its floats may be rounded in another way.")
    changes_interface: bool = False
    nodes: int = Field(0, description="How many nodes the graph gained.")
    bytes: int | None = Field(
        None, description="The largest tensor that it adds, at the largest shapes; null is unknown."
    )
    work: int | None = Field(
        None, description="The operations that its nodes do, at the usual shapes."
    )
    work_before: int | None = Field(None, description="The same, of the nodes that it replaced.")
    dump: str | None = Field(None, description="The dump of `optimize` with its before and after.")
    cures_engine: bool = Field(False, description="True if an engine was wrong without it.")
    latency: Latency | None = Field(None, description="Of such a cure, if both engines were timed.")


class DeclinedRepair(Frozen):
    """A repair that matched a step, and was not made."""

    code: str
    reason: str
    setting: str | None = Field(None, description="The field of the spec that governs it.")
    location: Location = Location()
    dropped: bool = Field(False, description="True if it was made, and failed verification.")

    def as_hint(self) -> str:
        setting = f" The spec's `{self.setting}` governs that." if self.setting else ""
        verb = "was dropped" if self.dropped else "declined"
        return f"The repair `{self.code}` {verb}. {self.reason}{setting}"


class Divergence(Frozen):
    """Where a converted model first parts from the model."""

    shapes: dict[str, list[int]] = Field(description="Of the inputs on which it does.")
    output: str | None = Field(None, description="The output that showed it.")
    max_error: float | None = Field(None, description="Its largest finite absolute difference.")
    node: str | None = Field(None, description="The first ONNX node whose result differs.")
    op: str | None = None
    difference: str | None = Field(None, description="How that node's result differs.")


class Failure(Frozen):
    """Why the job failed, and what to do about it."""

    code: str
    stage: StageName
    cause: str
    hints: list[str]
    op: str | None = None
    location: Location | None = None
    detail: str | None = Field(None, description="The original error text, shortened.")
    divergence: Divergence | None = None
    reproducer: str | None = Field(None, description="The name of that artifact.")

    def as_blocker(self, limit_of: LimitOf | None = None) -> Blocker:
        shared = self.model_dump(include={"code", "stage", "cause", "hints", "op"})
        locations = [self.location] if self.location else []
        return Blocker(**shared, locations=locations, limit_of=limit_of)


class Blocker(Frozen):
    """One cause that stops the conversion, and every place that has it."""

    code: str
    stage: StageName
    cause: str
    hints: list[str]
    op: str | None = None
    locations: list[Location] = []
    limit_of: LimitOf | None = Field(
        None,
        description="Whether another TensorRT could take it. Null if the fault is not in the "
        "model's graph, but in the file, the spec or the machine.",
    )
    wider_repairs: Literal["safe", "all", "no"] | None = Field(
        None, description="The `repairs` setting that gets past it. Null if none was tried."
    )


class Reproducer(Frozen):
    """What reproducer.zip holds."""

    nodes: int
    real_weights: bool = Field(description="Whether any of the model's own weights remain.")
    real_inputs: bool = Field(
        False, description="Whether its inputs come from your samples, or from your model's layers."
    )
    exhaustive: bool = Field(description="False if the search for a smaller graph ran out of time.")


class Stage(Frozen):
    """A stage's last status, and its time over all rounds."""

    name: StageName
    status: StageStatus
    reason: str | None = Field(None, description="Why it was skipped.")
    seconds: float = 0
    dumps: list[str] = []


class Count(Frozen):
    """Where to read how much of a padded output is valid."""

    output: str = Field(description="An extra ONNX output. Past the axis's size, rows were cut.")
    axis: int


class Output(Frozen):
    """One result of the model, as the ONNX file returns it."""

    name: str
    dtype: str
    shape: list[int] | None = Field(None, description="At the usual input shapes, unpadded.")
    count: Count | None = Field(
        None, description="Only on a padded output.", exclude_if=lambda count: count is None
    )
    padded_to: int | None = Field(
        None, description="The size of its padded axis.", exclude_if=lambda size: size is None
    )

    @property
    def returned_shape(self) -> list[int | None] | None:
        """Its shape in the file. Null is a padded size that the report does not have."""
        if self.shape is None:
            return None
        padded = self.count.axis if self.count else None
        return [self.padded_to if axis == padded else size for axis, size in enumerate(self.shape)]


class Artifact(Frozen):
    name: str
    bytes: int
    sha256: str

    @classmethod
    def of(cls, file: Path) -> Artifact:
        with file.open("rb") as content:
            sha256 = hashlib.file_digest(content, "sha256").hexdigest()
        return cls(name=file.name, bytes=file.stat().st_size, sha256=sha256)


class Engine(Frozen):
    """What can load the engine, and whether it has run."""

    runtime: Literal["tensorrt", "tensorrt-rtx"]
    version: str
    executed: bool = Field(description="True only if it ran on a GPU and agreed with the model.")
    gpu: str | None = Field(None, description="The GPU of the machine that built it.")
    plugins: list[Plugin] = Field([], description="Those that the program which loads it needs.")


class Parameter(Frozen):
    """One argument of the model."""

    name: str
    type: str
    required: bool = True


class ModelInfo(Frozen):
    """What the upload is."""

    kind: ModelKind
    traced: bool | None = Field(None, description="For TorchScript: whether it is a trace.")
    opset: int | None = None
    producer: str | None = None
    signature: list[Parameter]
    returns: str
    parameters: int = Field(description="The number of values in its weights.")
    operators: dict[str, int]
    has_halves: bool = Field(False, description="For ONNX: whether it has half-precision values.")
    evaluated: bool = Field(
        False, description="For ONNX: whether ONNX Runtime cannot load it as it is."
    )
    architecture: str | None = Field(None, description="For a Hugging Face model: its class.")


class Releases(Frozen):
    """A range of torch releases, such as 1.9 to 1.11. Both ends are included; null is open."""

    oldest: str | None = None
    newest: str | None = None

    def __str__(self) -> str:
        if self.oldest and self.newest:
            same = self.oldest == self.newest
            return f"torch {self.oldest}" + ("" if same else f" to {self.newest}")
        if self.oldest:
            return f"torch {self.oldest} or later"
        return f"torch {self.newest} or earlier" if self.newest else "any torch"


class Evidence(Frozen):
    """Something in an archive, and the releases that write it."""

    sign: str
    torch: Releases


class Rejection(Frozen):
    """Loaders that cannot read an archive."""

    loader: Literal["torch.jit.load", "lite interpreter"]
    torch: Releases
    reason: str
    error: str | None = Field(None, description="A part of the message that they fail with.")
    certain: bool = Field(True, description="False if they fail only in the case of `reason`.")


class ArchiveInfo(Frozen):
    """What a TorchScript file says of itself, read without loading it. Null is unknown."""

    container: Literal["zip", "legacy-zip", "flatbuffer"]
    format_version: int | None = None
    written_by: Releases
    evidence: list[Evidence]
    frozen: bool | None = None
    mobile_optimized: bool | None = None
    lite_interpreter: bool
    bytecode_version: int | None = None
    rejected_by: list[Rejection] = Field(description="Other loaders may still lack an operator.")


class Attempt(Frozen):
    """One candidate graph, and why it lost if it did."""

    round: int
    route: str
    optimized: bool
    repaired: bool = False
    cures: list[str] = Field([], description="What it tried against a wrong engine, in words.")
    lost: str | None = None


class TrialResult(Frozen):
    """One comparison with the model."""

    label: str
    shapes: dict[str, list[int]]
    max_error: float = Field(description="The largest absolute difference in a float output.")
    tolerance_used: float = Field(
        description="The largest difference as a share of its bound. 0 under a budget."
    )


class AppliedTolerance(Frozen):
    """Floats agreed within `rtol * |value| + max(atol, atol_of_max * the channel's scale)`."""

    rtol: float
    atol: float
    atol_of_max: float


class Check(Frozen):
    """A comparison that ran to its end and passed."""

    stage: StageName
    runner: str
    tolerance: AppliedTolerance | None = Field(description="Null where `accuracy` stands for it.")
    accuracy: AccuracyResult | None = Field(None, description="For int8 and fp8.")
    trials: list[TrialResult]
    ties: int = Field(0, description="Values that differed because of a tie, exact or near.")
    rounded: int = Field(0, description="Floats that differed only as the model does from itself.")
    set_aside: int = Field(
        0, description="Test inputs on which the model itself leaves much of an output open."
    )
    unequal_refused: int = Field(
        0, description="Inputs with unequal sizes, as in broadcasting, for which it gave an error."
    )
    overflows: int = Field(0, description="Test inputs that went past a bound: not compared.")


class Report(Frozen):
    """The outcome of a conversion."""

    version: Literal[1] = 1
    status: Literal["succeeded", "failed", "cancelled"] = "failed"
    stages: list[Stage] = [
        Stage(name=name, status="skipped", reason=NOT_REACHED) for name in STAGES
    ]
    model: ModelInfo | None = None
    archive: ArchiveInfo | None = None
    inputs: list[Input] = []
    domain: list[ValueRange] = Field([], description="The values that each input is checked for.")
    outputs: list[Output] = []
    overflow: str | None = Field(
        None, description="An extra ONNX output that is true when more rows were due than `pad_to`."
    )
    artifacts: list[Artifact] = []
    attachments: list[Artifact] = Field(
        [], description="The logs, dumps and report.md that `modelkiln convert` wrote beside it."
    )
    lowering: Lowering | None = Field(None, description="Null in fp32.")
    fusion: Fusion | None = Field(None, description="For the targets tensorrt and onnx.")
    engine: Engine | None = None
    release: AskedRelease | None = Field(None, description="For the spec's `tensorrt_release`.")
    measurements: Measurements | None = None
    pte: Pte | None = None
    dlc: Dlc | None = None
    attempts: list[Attempt] = []
    checks: list[Check] = []
    repairs: list[Repair] = []
    declined_repairs: list[DeclinedRepair] = []
    warnings: list[Finding] = []
    failure: Failure | None = None
    blockers: list[Blocker] = Field([], description="Every cause found. `failure` is the first.")
    blockers_complete: bool = Field(
        False, description="Whether the search for further blockers covered the whole model."
    )
    reproducer: Reproducer | None = None
    versions: dict[str, str] = {}
    recipe: Recipe | None = Field(None, description="Of a job that succeeded.")
    followed_recipe: bool = Field(False, description="Whether it began from an earlier job's.")
    cached_from: str | None = Field(
        None, description="The job that did the work. The rest of this report is that job's."
    )

    def stage(self, name: StageName) -> Stage:
        return self.stages[STAGES.index(name)]

    def with_stage(self, name: StageName, **changes: object) -> Report:
        stages = [s.model_copy(update=changes) if s.name == name else s for s in self.stages]
        return self.model_copy(update={"stages": stages})

    def failed(self, failure: Failure) -> Report:
        report = self.with_stage(failure.stage, status="failed", reason=None)
        blockers = self.blockers or [failure.as_blocker()]
        changes = {"status": "failed", "failure": failure, "blockers": blockers}
        return report.model_copy(update=changes)

    def cancelled(self, during: StageName | None = None) -> Report:
        report = self.model_copy(update={"status": "cancelled", "failure": None, "blockers": []})
        if during is None:
            return report
        return report.with_stage(during, status="skipped", reason="Cancelled while it ran.")


class Inspection(Frozen):
    """What an upload is, found without converting it."""

    model: ModelInfo | None = None
    archive: ArchiveInfo | None = None
    suggested_spec: dict[str, JsonValue] | None = Field(
        None, description="A spec to edit. A null is something that the upload does not tell."
    )
    warnings: list[Finding] = []
    failure: Failure | None = None
