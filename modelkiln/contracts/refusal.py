"""The exception that ends a stage with a cause and hints."""

from __future__ import annotations

import re

from modelkiln.contracts.codes import Caution, Code
from modelkiln.contracts.report import Divergence, Failure, Finding, Location, StageName

_DETAIL_CHARACTERS = 4000
_SUMMARY_CHARACTERS = 400
_OUT_OF_MEMORY = re.compile(
    r"can't allocate memory|bad_alloc|Failed to allocate memory|out of memory", re.IGNORECASE
)
_OF_THE_GPU = re.compile(r"\bCUDA\b.{0,40}out.of.memory", re.IGNORECASE)
_ONNX_RUNTIME_PREFIX = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")
_NATIVE_SOURCE = re.compile(r"/\S+\.(?:cc|h|cpp):\d+ .*?\) (?:const )?(?:\[.*?\] )?")


class Refusal(Exception):
    def __init__(
        self,
        code: Code,
        cause: str,
        *hints: str,
        op: str | None = None,
        location: Location | None = None,
        detail: object = None,
    ) -> None:
        super().__init__(cause)
        self.code, self.cause, self.hints = code, cause, hints
        self.op, self.location = op, location
        self.divergence: Divergence | None = None
        self.detail = None if detail is None else _shorten(str(detail).strip(), _DETAIL_CHARACTERS)

    def at(self, stage: StageName) -> Failure:
        return Failure(
            code=self.code.value,
            stage=stage,
            cause=self.cause,
            hints=list(self.hints),
            op=self.op,
            location=self.location,
            detail=self.detail,
            divergence=self.divergence,
        )


class GpuOutOfMemory(Refusal):
    """The GPU had too little memory free. That says nothing of the graph, so no step answers it."""

    def __init__(self, cause: str, *, detail: object = None) -> None:
        super().__init__(
            Code.GPU_OUT_OF_MEMORY,
            cause,
            "Free the GPU's memory and run the job again: nvidia-smi lists the programs that hold "
            "it. On a Jetson, the GPU shares the machine's memory with every program.",
            'If the GPU is otherwise idle, lower max_shape, set "precision": "fp16", or use a GPU '
            "with more memory.",
            detail=detail,
        )


def caution(code: Caution, summary: str, location: Location | None = None) -> Finding:
    return Finding(code=code.value, summary=summary, location=location or Location())


def as_refusal(error: Exception) -> Refusal:
    """Gives any error a code. A lack of memory wins, whichever step ran into it."""
    origin = error.__cause__ if isinstance(error, Refusal) else error
    for each in (error, origin):
        if isinstance(each, GpuOutOfMemory):
            return each
    if origin is not None and lacks_memory(origin):
        cause = f"An allocation failed: {gist(origin)}"
        return GpuOutOfMemory(cause) if _OF_THE_GPU.search(cause) else out_of_memory(cause)
    if isinstance(error, Refusal):
        return error
    return Refusal(
        Code.UNCLASSIFIED,
        f"The stage stopped on an unexpected {type(error).__name__}: {gist(error)}",
        "The stage's log has the traceback. Please report it as a bug, with this report.",
        detail=error,
    )


def lacks_memory(error: BaseException) -> bool:
    """Tells whether memory ran out, the host's or the GPU's, so that the graph is not to blame."""
    is_known = isinstance(error, MemoryError | GpuOutOfMemory)
    return is_known or bool(_OUT_OF_MEMORY.search(gist(error)))


def out_of_memory(cause: str) -> Refusal:
    return Refusal(
        Code.OUT_OF_MEMORY,
        cause,
        "Lower max_shape: the model runs at the largest shape, and its results are kept.",
        "Use a worker with more memory, or raise MODELKILN_JOB_MEMORY.",
    )


def innermost(error: BaseException) -> BaseException:
    """Gives the error that the others were raised from."""
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def gist(error: object) -> str:
    """The one line of an error that says what happened, without tracebacks or IR."""
    text = str(error).strip()
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if not lines:
        return type(error).__name__
    if "Traceback of TorchScript" in text:
        raised = [line for line in lines if re.match(r"[\w.]+(Error|Exception): ", line)]
        line = (raised or lines)[-1].removeprefix("RuntimeError: ").removeprefix("builtins.")
    elif _ONNX_RUNTIME_PREFIX.match(text):
        line = _NATIVE_SOURCE.sub("", _ONNX_RUNTIME_PREFIX.sub("", " ".join(lines)))
    else:
        line = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    return _shorten(line, _SUMMARY_CHARACTERS)


def _shorten(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} […] {text[-most // 2 :]}"
