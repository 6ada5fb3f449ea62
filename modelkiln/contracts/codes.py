"""The stable codes of failures and warnings. Each has a page in `catalogue/`."""

from enum import StrEnum


class Code(StrEnum):
    UNRECOGNISED_FILE = "unrecognised-file"
    DAMAGED_FILE = "damaged-file"
    NOT_DOWNLOADED = "not-downloaded"
    WEIGHTS_ONLY = "weights-only"
    PICKLED_MODULE = "pickled-module"
    FOREIGN_MODEL = "foreign-model"
    UNSUPPORTED_ARCHIVE = "unsupported-archive"
    LOAD_FAILED = "load-failed"
    OPSET_TOO_OLD = "opset-too-old"
    EXTERNAL_DATA_MISSING = "external-data-missing"
    INPUT_SHAPES_NEEDED = "input-shapes-needed"
    SPEC_MISMATCH = "spec-mismatch"
    BAD_SAMPLES = "bad-samples"
    MODEL_REJECTS_INPUT = "model-rejects-input"
    FROZEN_TRACE = "frozen-trace"
    UNSUPPORTED_OUTPUT = "unsupported-output"
    OUTPUT_STRUCTURE_VARIES = "output-structure-varies"
    RANDOM_OUTPUT = "random-output"
    STATEFUL_MODEL = "stateful-model"
    NO_FINITE_OUTPUT = "no-finite-output"
    UNSUPPORTED_OPERATOR = "unsupported-operator"
    NOT_LIFTABLE = "not-liftable"
    EXPORT_FAILED = "export-failed"
    OPSET_UNREACHABLE = "opset-unreachable"
    INVALID_ONNX = "invalid-onnx"
    RUN_FAILED = "run-failed"
    SHAPE_MISMATCH = "shape-mismatch"
    TYPE_MISMATCH = "type-mismatch"
    VALUE_MISMATCH = "value-mismatch"
    VALIDATION_REQUIRED = "validation-required"
    SAMPLES_NEEDED = "samples-needed"
    ACCURACY_NOT_MET = "accuracy-not-met"
    TARGET_MISSING = "target-missing"
    TENSORRT_MISSING = "tensorrt-missing"
    TENSORRT_UNSUPPORTED = "tensorrt-unsupported"
    DATA_DEPENDENT_SHAPE = "data-dependent-shape"
    BUILD_FAILED = "build-failed"
    RANGE_NOT_BUILDABLE = "range-not-buildable"
    OPTION_UNAVAILABLE = "option-unavailable"
    PLUGIN_MISSING = "plugin-missing"
    PLUGIN_STATIC_SHAPES = "plugin-static-shapes"
    CUSTOM_OPERATOR_MISSING = "custom-operator-missing"
    LIBRARY_FAILED = "library-failed"
    EXECUTORCH_UNSUPPORTED = "executorch-unsupported"
    DLC_UNSUPPORTED = "dlc-unsupported"
    FIXED_SHAPES_NEEDED = "fixed-shapes-needed"
    FILE_ACCESS = "file-access"
    TOO_LARGE = "too-large"
    CRASHED = "crashed"
    TIMED_OUT = "timed-out"
    OUT_OF_MEMORY = "out-of-memory"
    WORKER_LOST = "worker-lost"
    UNCLASSIFIED = "unclassified"


class Caution(StrEnum):
    MOVED_TO_CPU = "moved-to-cpu"
    MOBILE_MENDED = "mobile-mended"
    SWITCHED_TO_EVAL = "switched-to-eval"
    FREE_AXIS_FIXED = "free-axis-fixed"
    INPUTS_REJECTED = "inputs-rejected"
    TRACE_MAY_BE_FROZEN = "trace-may-be-frozen"
    WEAK_CHECK = "weak-check"
    BRANCH_NOT_TESTED = "branch-not-tested"
    NEAR_TIES = "near-ties"
    NOT_VERIFIED = "not-verified"
    ENGINE_TYPE_DIFFERS = "engine-type-differs"
    ENGINE_NOT_RUN = "engine-not-run"
    KEPT_IN_FLOAT32 = "kept-in-float32"
    NEEDS_PLUGIN = "needs-plugin"
    PLUGIN_REPLACED = "plugin-replaced"
    TRITON_GETS_ONNX = "triton-gets-onnx"
    NOT_DELEGATED = "not-delegated"
    NOT_A_DEVICE = "not-a-device"
    NOT_CONFINED = "not-confined"


IN_THE_GRAPH = frozenset(
    {Code.UNSUPPORTED_OPERATOR, Code.NOT_LIFTABLE, Code.EXPORT_FAILED}
    | {Code.STATEFUL_MODEL, Code.RANDOM_OUTPUT, Code.UNSUPPORTED_OUTPUT}
    | {Code.OUTPUT_STRUCTURE_VARIES}
)
"""Faults that leave no ONNX graph, whatever the target."""
IN_VERIFYING = frozenset(
    {Code.INVALID_ONNX, Code.RUN_FAILED}
    | {Code.SHAPE_MISMATCH, Code.TYPE_MISMATCH, Code.VALUE_MISMATCH}
)
IN_BUILDING = frozenset(
    {Code.TENSORRT_UNSUPPORTED, Code.DATA_DEPENDENT_SHAPE}
    | {Code.BUILD_FAILED, Code.RANGE_NOT_BUILDABLE, Code.DLC_UNSUPPORTED}
    | {Code.PLUGIN_MISSING, Code.PLUGIN_STATIC_SHAPES, Code.LIBRARY_FAILED}
)
EXAMINED = IN_THE_GRAPH | IN_VERIFYING | IN_BUILDING | {Code.CRASHED}
