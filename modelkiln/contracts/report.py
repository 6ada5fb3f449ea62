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
    """A warning: something to know about the result, which did not stop the job."""

    code: str = Field(
        description="A stable code. For a warning, `modelkiln explain CODE` prints its page."
    )
    summary: str = Field(description="What was found or done, in a sentence or two.")
    location: Location = Field(Location(), description="The place in your model that it concerns.")


class Latency(Frozen):
    """What a cure costs: the median time of a run at the first profile's usual shape."""

    shapes: dict[str, list[int]] = Field(description="The shape of each input in those runs.")
    without_ms: float = Field(
        description="The time of the engine that lacked only this cure, in milliseconds."
    )
    with_ms: float = Field(description="The time of the published engine, in milliseconds.")


class Repair(Finding):
    """A rewrite of the graph, or a cure: a change to the build that corrects a wrong engine.

    There is one entry for each rule and line of your code, and one for each cure.
    """

    op: str | None = Field(None, description="The operator that was rewritten.")
    count: int = Field(1, description="How many nodes this entry covers.")
    exact: bool = Field(
        True,
        description="False if floats may be rounded differently, as when a sum changes its order.",
    )
    changes_interface: bool = Field(False, description="Whether it changes an input or an output.")
    nodes: int = Field(
        0, description="How many nodes the graph gained. It is negative if the graph lost some."
    )
    bytes: int | None = Field(
        None,
        description="The size of the largest tensor that it adds, at the maximum shapes. Tensors "
        "of unknown size are not counted.",
    )
    work: int | None = Field(
        None,
        description="The operations that its nodes do at the usual shapes: multiply-adds, a "
        "sort's comparisons, or else the elements that a node touches.",
    )
    work_before: int | None = Field(
        None, description="The same count for the nodes that it replaced."
    )
    dump: str | None = Field(
        None,
        description="The name of the dump of `optimize` that shows the nodes before and after.",
    )
    cures_engine: bool = Field(
        False, description="True for a cure, which was made because an engine's results were wrong."
    )
    latency: Latency | None = Field(
        None,
        description="What a cure costs. Null unless the engines with and without it were timed in "
        "the same way.",
    )


class DeclinedRepair(Frozen):
    """A repair that matched a part of the graph and was not made."""

    code: str = Field(description="The repair's stable code.")
    reason: str = Field(description="Why it was not made.")
    setting: str | None = Field(
        None, description="The field of the spec that ruled it out, if one did."
    )
    location: Location = Field(Location(), description="The place in your model that it matched.")
    dropped: bool = Field(
        False, description="True if it was made, and then undone because it failed verification."
    )

    def as_hint(self) -> str:
        setting = f" The spec's `{self.setting}` controls that." if self.setting else ""
        verb = "was dropped" if self.dropped else "declined"
        return f"The repair `{self.code}` {verb}. {self.reason}{setting}"


class Divergence(Frozen):
    """Where the converted model first differs from the original."""

    shapes: dict[str, list[int]] = Field(
        description="The shape of each input in the run that differed."
    )
    output: str | None = Field(
        None, description="The output that differed. Null if the graph gave no result to compare."
    )
    max_error: float | None = Field(
        None, description="The largest finite absolute difference in that output."
    )
    node: str | None = Field(
        None, description="The first ONNX node whose result differs, if it was found."
    )
    op: str | None = Field(None, description="The operator of that node.")
    difference: str | None = Field(None, description="How that node's result differs.")


class Failure(Frozen):
    """Why the job failed, and what to do about it."""

    code: str = Field(description="A stable code. `modelkiln explain CODE` prints its page.")
    stage: StageName = Field(description="The stage at which the job stopped.")
    cause: str = Field(description="What is wrong.")
    hints: list[str] = Field(
        description="What to do about it. Each hint is prose, which may be followed by lines of "
        "code that are indented by four spaces."
    )
    op: str | None = Field(None, description="The operator at fault, if it is known.")
    location: Location | None = Field(
        None, description="The place in your model that is at fault, if it is known."
    )
    detail: str | None = Field(None, description="The original text of the error, shortened.")
    divergence: Divergence | None = Field(
        None, description="Where the results differ, if a comparison with the model failed."
    )
    reproducer: str | None = Field(
        None, description="The name of the artifact that reproduces the failure, if there is one."
    )

    def as_blocker(self, limit_of: LimitOf | None = None) -> Blocker:
        shared = self.model_dump(include={"code", "stage", "cause", "hints", "op"})
        locations = [self.location] if self.location else []
        return Blocker(**shared, locations=locations, limit_of=limit_of)


class Blocker(Frozen):
    """One cause that stops the conversion, with every place in the model that has it."""

    code: str = Field(description="A stable code, as in a failure.")
    stage: StageName = Field(description="The stage that it stops.")
    cause: str = Field(description="What is wrong.")
    hints: list[str] = Field(
        description="What to do about it, in the same form as a failure's hints."
    )
    op: str | None = Field(None, description="The operator at fault, if it is known.")
    locations: list[Location] = Field(
        [], description="The places in your model that have it, up to 200."
    )
    limit_of: LimitOf | None = Field(
        None,
        description="Whether another TensorRT could build it.\n"
        "- `every-tensorrt`: none can, or it leaves no ONNX graph to build.\n"
        "- `installed-tensorrt`: another release or flavour may.\n"
        "- `unknown`: it is not known.\n"
        "- null: the fault is in the file, the spec or the machine and not in the graph, or the "
        "target is not TensorRT.",
    )
    wider_repairs: Literal["safe", "all", "no"] | None = Field(
        None,
        description="Whether a wider setting of the spec's `repairs` gets past it.\n"
        "- `safe` or `all`: that setting does. The first hint says whether the whole model then "
        "builds, and what its outputs become.\n"
        "- `no`: no setting does. The hints say why each repair declined.\n"
        "- null: it is not a refusal by TensorRT, or the time for diagnosis ran out.",
    )


class Reproducer(Frozen):
    """What `reproducer.zip` holds. Read `real_weights` and `real_inputs` before you share it."""

    nodes: int = Field(
        description="The number of nodes in the smallest graph that was found to show the failure."
    )
    real_weights: bool = Field(
        description="Whether any of your model's own weights remain in it. Every constant counts, "
        "except an operator's settings and single integers."
    )
    real_inputs: bool = Field(
        False,
        description="Whether its inputs come from your samples, or from your model's earlier "
        "layers.",
    )
    exhaustive: bool = Field(description="False if the search for a smaller graph ran out of time.")


class Stage(Frozen):
    """One stage of the job. It runs again for each candidate graph that reaches it."""

    name: StageName = Field(
        description="Which stage it is.\n"
        "- `inspect` loads the model, settles its inputs and computes the reference outputs.\n"
        "- `export` makes an ONNX graph.\n"
        "- `optimize` simplifies the graph, lowers its precision and makes repairs.\n"
        "- `verify` compares the ONNX file with the model, on ONNX Runtime.\n"
        "- `build` makes the engine, or another target's file.\n"
        "- `validate` compares what was built with the model."
    )
    status: StageStatus = Field(description="How its last run for the reported candidate ended.")
    reason: str | None = Field(None, description="Why it was skipped, if it was.")
    seconds: float = Field(0, description="Its total time, over all candidates.")
    dumps: list[str] = Field(
        [],
        description="The names of its dumps, which are text files that show the model at this "
        "stage.",
    )


class Count(Frozen):
    """Where to read how much of a padded output is valid."""

    output: str = Field(
        description="The name of an extra int64 output, which holds the number of valid rows. It "
        "is one more than the capacity if the `overflow` output is true."
    )
    axis: int = Field(description="The padded axis. Zeros follow the valid rows along it.")


class Output(Frozen):
    """One result of the model, as `model.onnx` returns it."""

    name: str = Field(description="Its name in the ONNX file and the engine.")
    dtype: str = Field(description="The type of its elements, such as `float32`.")
    shape: list[int] | None = Field(
        None,
        description="Its shape at the usual input shapes, without padding. Null if the model "
        "could not be run.",
    )
    count: Count | None = Field(
        None,
        exclude_if=lambda count: count is None,
        description="Where to read how much of it is valid. Only a padded output has this field.",
    )
    padded_to: int | None = Field(
        None,
        exclude_if=lambda size: size is None,
        description="The size of the padded axis in the file, which is its capacity. Only a "
        "padded output has this field.",
    )

    @property
    def returned_shape(self) -> list[int | None] | None:
        """Its shape in the file. Null is a padded size that the report does not have."""
        if self.shape is None:
            return None
        padded = self.count.axis if self.count else None
        return [self.padded_to if axis == padded else size for axis, size in enumerate(self.shape)]


class Artifact(Frozen):
    """A file that the job wrote."""

    name: str = Field(
        description="Its name, such as `model.onnx`. For an attachment, its path in the output "
        "folder."
    )
    bytes: int = Field(description="Its size.")
    sha256: str = Field(description="Its SHA-256 hash, in hexadecimal.")

    @classmethod
    def of(cls, file: Path) -> Artifact:
        with file.open("rb") as content:
            sha256 = hashlib.file_digest(content, "sha256").hexdigest()
        return cls(name=file.name, bytes=file.stat().st_size, sha256=sha256)


class Engine(Frozen):
    """What can load the engine, and whether it has been run."""

    runtime: Literal["tensorrt", "tensorrt-rtx"] = Field(
        description="The flavour of TensorRT that built it, and that must load it."
    )
    version: str = Field(description="The version of that runtime.")
    executed: bool = Field(description="True only if it ran on a GPU and agreed with the model.")
    gpu: str | None = Field(
        None, description="The GPU of the machine that built it. Null if that had none."
    )
    plugins: list[Plugin] = Field(
        [],
        description="The plugins that a program must register before it loads the engine. The "
        "engine does not contain their libraries.",
    )


class Parameter(Frozen):
    """One argument of the model."""

    name: str = Field(description="The argument's name.")
    type: str = Field(description="Its type, as the upload states it.")
    required: bool = Field(True, description="Whether a call must give it.")


class ModelInfo(Frozen):
    """What the uploaded model is."""

    kind: ModelKind = Field(description="The format of the upload.")
    traced: bool | None = Field(
        None, description="For TorchScript, whether it was traced and not scripted."
    )
    opset: int | None = Field(None, description="For an ONNX upload, its opset.")
    producer: str | None = Field(
        None,
        description="For an ONNX upload, the tool that wrote it. For a Hugging Face model, the "
        "version of transformers that loaded it.",
    )
    signature: list[Parameter] = Field(description="The model's arguments, in order.")
    returns: str = Field(description="What the model returns, as text.")
    parameters: int = Field(description="The number of values in its weights.")
    operators: dict[str, int] = Field(
        description="How many times each operator occurs in it, the most frequent first."
    )
    has_halves: bool = Field(
        False, description="For an ONNX upload, whether it has float16 or bfloat16 values."
    )
    evaluated: bool = Field(
        False,
        description="For an ONNX upload, whether ONNX Runtime could not load it as it came. The "
        "reference outputs then come from the same graph at an older opset, or from ONNX's own "
        "evaluator.",
    )
    architecture: str | None = Field(
        None, description="For a Hugging Face model, the name of its class."
    )


class Releases(Frozen):
    """A range of torch releases, such as 1.9 to 1.11, which includes both ends."""

    oldest: str | None = Field(
        None, description="The oldest release. Null if there is no lower bound."
    )
    newest: str | None = Field(
        None, description="The newest release. Null if there is no upper bound."
    )

    def __str__(self) -> str:
        if self.oldest and self.newest:
            same = self.oldest == self.newest
            return f"torch {self.oldest}" + ("" if same else f" to {self.newest}")
        if self.oldest:
            return f"torch {self.oldest} or later"
        return f"torch {self.newest} or earlier" if self.newest else "any torch"


class Evidence(Frozen):
    """A mark in a TorchScript file that only some releases of torch leave."""

    sign: str = Field(description="What was found in the file.")
    torch: Releases = Field(description="The releases that leave it.")


class Rejection(Frozen):
    """Releases of torch whose loader cannot read a TorchScript file."""

    loader: Literal["torch.jit.load", "lite interpreter"] = Field(
        description="The loader that fails."
    )
    torch: Releases = Field(description="The releases in which it fails.")
    reason: str = Field(description="Why they fail.")
    error: str | None = Field(
        None,
        description="A part of the message that they fail with, which often suggests a damaged "
        "file.",
    )
    certain: bool = Field(
        True, description="False if they fail only in the case that `reason` describes."
    )


class ArchiveInfo(Frozen):
    """What a TorchScript file says of itself.

    It is read without loading the file, so it is there even if loading fails. A field is null if
    the file does not show it.
    """

    container: Literal["zip", "legacy-zip", "flatbuffer"] = Field(
        description="The file's layout. `legacy-zip` is that of torch 1.2 and earlier."
    )
    format_version: int | None = Field(
        None,
        description="The format version that torch recorded. It depends on the operators that are "
        "used, and not only on the release.",
    )
    written_by: Releases = Field(
        description="The releases of torch that can have last saved the file: the range that all "
        "the `evidence` shares. If the evidence conflicts, the upper end is dropped."
    )
    evidence: list[Evidence] = Field(
        description="The marks from which `written_by` is inferred, since the file does not name "
        "its release."
    )
    frozen: bool | None = Field(None, description="Whether it went through `torch.jit.freeze`.")
    mobile_optimized: bool | None = Field(
        None, description="Whether it went through `optimize_for_mobile`."
    )
    lite_interpreter: bool = Field(
        description="Whether it has bytecode for the lite interpreter of PyTorch Mobile."
    )
    bytecode_version: int | None = Field(None, description="The version of that bytecode.")
    rejected_by: list[Rejection] = Field(
        description="The releases of torch that cannot read the file. Only its format is judged, "
        "so a release that is not listed may still lack one of the model's operators."
    )


class Attempt(Frozen):
    """One candidate graph that the job tried."""

    round: int = Field(
        description="The number of the round that tried it, which its events and dumps carry too."
    )
    route: str = Field(
        description="How the model became ONNX, such as `lifter` (modelkiln's own exporter), "
        "`torch.onnx (dynamo)` or `uploaded ONNX`."
    )
    optimized: bool = Field(
        description="Whether the graph was simplified, or else left as it was exported."
    )
    repaired: bool = Field(False, description="Whether it had any repair or cure.")
    cures: list[str] = Field(
        [], description="The cures that it tried against a wrong engine, in words."
    )
    lost: str | None = Field(None, description="Why the job gave it up. Null if it did not.")


class TrialResult(Frozen):
    """The comparison with the model on one test input or sample."""

    label: str = Field(description="Which input it was, such as `sample 0`.")
    shapes: dict[str, list[int]] = Field(description="The shape of each input.")
    max_error: float = Field(description="The largest absolute difference in any float output.")
    tolerance_used: float = Field(
        description="The largest difference, as a share of what the tolerance allows. It is 1 if "
        "a larger difference was excused, and 0 under an accuracy budget."
    )


class AppliedTolerance(Frozen):
    """The tolerance that a check used.

    Floats agreed within `rtol * |value| + max(atol, atol_of_max * scale)`. The scale is the
    output's largest magnitude, or four times that of the value's own channel if that is less.
    """

    rtol: float = Field(description="The relative tolerance, as a share of the model's own value.")
    atol: float = Field(description="The absolute tolerance.")
    atol_of_max: float = Field(
        description="The absolute tolerance as a share of the scale. It is 0 if the spec has its "
        "own `tolerance`."
    )


class Check(Frozen):
    """A comparison with the model that ran to its end and passed."""

    stage: StageName = Field(description="The stage that made it.")
    runner: str = Field(
        description="What ran the converted model. It ends in `(against model.onnx)` if the "
        "results were compared with that file's, and not with the original model's."
    )
    tolerance: AppliedTolerance | None = Field(
        description="The tolerance that floats met. Null if they were judged by `accuracy`."
    )
    accuracy: AccuracyResult | None = Field(
        None, description="The accuracy budget and each output's figures, in `int8` and `fp8`."
    )
    trials: list[TrialResult] = Field(
        description="The result on each input that was compared. Under an accuracy budget, only "
        "those that the budget was judged on are listed."
    )
    ties: int = Field(
        0,
        description="How many values differed and were excused because of a tie, exact or near, "
        "as in a sort or at a threshold.",
    )
    rounded: int = Field(
        0,
        description="How many floats differed and were excused because the model's own result "
        "moves there when it is rounded differently.",
    )
    set_aside: int = Field(
        0,
        description="How many test inputs were not counted, because rounding or ties decide too "
        "much of the model's own output on them.",
    )
    unequal_refused: int = Field(
        0,
        description="How many test inputs the built file refused with an error, because they gave "
        "different sizes to axes that are usually equal, as in broadcasting.",
    )
    overflows: int = Field(
        0,
        description="How many test inputs made the `overflow` output true, and so were not "
        "compared.",
    )


class Report(Frozen):
    """The outcome of a conversion. Every job that ends has one."""

    version: Literal[1] = Field(1, description="The version of the report's format.")
    status: Literal["succeeded", "failed", "cancelled"] = Field(
        "failed", description="How the job ended."
    )
    stages: list[Stage] = Field(
        [Stage(name=name, status="skipped", reason=NOT_REACHED) for name in STAGES],
        description="All six stages, in the order in which they run.",
    )
    model: ModelInfo | None = Field(
        None, description="What the upload is. Null if it could not be loaded."
    )
    archive: ArchiveInfo | None = Field(
        None, description="What a TorchScript file says of itself. Null for other kinds of upload."
    )
    inputs: list[Input] = Field(
        [],
        description="The inputs of `model.onnx`, in order, with the shape ranges that they are "
        "checked for.",
    )
    domain: list[ValueRange] = Field(
        [], description="For each input, the values that the result is checked for."
    )
    outputs: list[Output] = Field(
        [],
        description="The model's outputs, in order. The counts of padded outputs and the "
        "`overflow` flag are not listed here.",
    )
    overflow: str | None = Field(
        None,
        description="The name of an extra output that is true when a size went past a bound from "
        "the spec, such as `pad_to` or an input's `high`. All results of that run are then "
        "invalid. Null if the graph has no such output.",
    )
    artifacts: list[Artifact] = Field([], description="The files that the job published.")
    attachments: list[Artifact] = Field(
        [],
        description="The logs, the dumps and `report.md` that `modelkiln convert` wrote beside "
        "the artifacts. It is empty in a report from the service or the library.",
    )
    lowering: Lowering | None = Field(
        None,
        description="Which layers are in the lower precision. Null if the spec's `precision` is "
        "`fp32`.",
    )
    fusion: Fusion | None = Field(
        None, description="Which operators were fused, for the targets `tensorrt` and `onnx`."
    )
    engine: Engine | None = Field(
        None, description="What can load `model.engine`. Null if no engine was published."
    )
    release: AskedRelease | None = Field(
        None,
        description="The release that the graph was made for, if the spec has `tensorrt_release`.",
    )
    measurements: Measurements | None = Field(
        None,
        description="The engine's speed and memory. Null unless it ran on a GPU and agreed with "
        "the model.",
    )
    pte: Pte | None = Field(
        None, description="What `model.pte` holds, for the target `executorch`."
    )
    dlc: Dlc | None = Field(None, description="What `model.dlc` holds, for the target `dlc`.")
    attempts: list[Attempt] = Field(
        [], description="Each candidate graph that the job tried, in order."
    )
    checks: list[Check] = Field(
        [],
        description="Each comparison with the model that passed. `validate` adds one or more for "
        "each profile of an engine.",
    )
    repairs: list[Repair] = Field(
        [], description="The repairs that are in `model.onnx`, and the cures for a wrong engine."
    )
    declined_repairs: list[DeclinedRepair] = Field(
        [],
        description="The repairs that matched a part of the graph and were not made. A job that "
        "succeeds lists only those that were dropped.",
    )
    warnings: list[Finding] = Field(
        [], description="What you should know about the result, though it did not stop the job."
    )
    failure: Failure | None = Field(None, description="Why the job failed. Null unless it did.")
    blockers: list[Blocker] = Field(
        [], description="Every cause of failure that was found. The first is the same as `failure`."
    )
    blockers_complete: bool = Field(
        False,
        description="Whether the search for further blockers covered the whole model. It is false "
        "if time ran out, or if a part of the graph could not be tried.",
    )
    reproducer: Reproducer | None = Field(
        None, description="What `reproducer.zip` holds, if the job made one."
    )
    versions: dict[str, str] = Field(
        {},
        description="The versions of modelkiln, torch, onnx and ONNX Runtime, and of TensorRT if "
        "it refused the graph.",
    )
    recipe: Recipe | None = Field(
        None,
        description="The choices that worked, for the model's next checkpoint to start from. Null "
        "unless the job succeeded.",
    )
    followed_recipe: bool = Field(
        False, description="Whether this job followed an earlier job's recipe."
    )
    cached_from: str | None = Field(
        None,
        description="The id of the job that did the work, if this result came from the cache. The "
        "rest of the report is then that job's.",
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

    model: ModelInfo | None = Field(
        None, description="What the upload is. Null if it could not be loaded."
    )
    archive: ArchiveInfo | None = Field(
        None, description="What a TorchScript file says of itself. Null for other kinds of upload."
    )
    suggested_spec: dict[str, JsonValue] | None = Field(
        None, description="A spec to edit. A null in it is something that the upload does not tell."
    )
    warnings: list[Finding] = Field([], description="What you should know about the upload.")
    failure: Failure | None = Field(
        None, description="Why the upload cannot be converted. Null if no reason was found."
    )
