"""Finds the cause of a failure among the errors that TensorRT has logged.

The builder logs each tactic that it skips, and goes on to the next. So only what follows the last
skipped tactic can have stopped it, and that tactic matters only if it left a layer with none.
"""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence

from modelkiln.contracts.refusal import GpuOutOfMemory

_SKIPPED = re.compile(r"Skipping tactic|Fall back to CPU graph reduction")
_NO_TACTIC = re.compile(r"Could not find any implementation for node")
_NO_CUDA = re.compile(r"CUDA initialization failure|cudaError \d")
_HOST_IS_FULL = re.compile(r"bad_alloc|Failed to allocate host memory")
_GPU_IS_FULL = re.compile(
    r"Requested amount of GPU memory|Device memory is insufficient|User allocator error allocating"
    r"|Error Code 2: OutOfMemory|(?<!ran )(?i:out.of.memory)|_STATUS_ALLOC_FAILED"
    r"|(?i:cuda ?(initialization failure with )?error:? 2\b)"
)
_PAST_WORKSPACE = re.compile(
    r"due to insufficient (workspace|memory)|Exceeded mem budget|ran out of (scratch )?memory"
)
_NOISE = re.compile(
    r"^\d+: |^\S* ?Error Code:? \d+: | In \w+ at \S+:\d+|^Invalid Node - .*\n"
    r"|^Assertion failed: .*?: |^\S* ?Skipping tactic \S+ due to (exception )?"
)
_NEXT_ERROR = re.compile(r"\n(?=\S* ?Error Code \d+: )")
# Myelin can append its whole graph to a message.
_MOST_CHARACTERS = 2000


def may_explain(warning: str) -> bool:
    """Tells whether a warning counts as an error, as releases log these at either level."""
    return any(form.search(warning) for form in (_SKIPPED, _GPU_IS_FULL, _NO_CUDA))


def begins_a_layer(message: str) -> bool:
    """Tells whether the builder has turned to another layer, and so got past all before it."""
    return message.startswith("=============== Computing costs for")


def without_cudas(errors: Sequence[str]) -> list[str]:
    """Leaves out CUDA's errors, which TensorRT-RTX logs and gets past if it has no usable GPU."""
    others = [text for text in errors if not _NO_CUDA.search(text)]
    return others or [text for text in errors if _GPU_IS_FULL.search(text)]


def plain(message: str) -> str:
    """Gives a message whole and on one line, without its codes and TensorRT's source paths."""
    while (shorter := _NOISE.sub("", message)) != message:
        message = shorter
    return textwrap.shorten(_NEXT_ERROR.split(message)[0], _MOST_CHARACTERS, placeholder=" […]")


def cause_among(errors: Sequence[str]) -> str:
    """Says why a call failed, from the errors that it logged."""
    tactic, fatal = _decisive(errors)
    if tactic and fatal:
        return f"{plain(tactic[-1]).rstrip('. ')}. That leaves no tactic: {plain(fatal[0])}"
    return plain(fatal[0] if fatal else tactic[-1]) if errors else "it gave no reason"


def raise_if_out_of_memory(
    errors: Sequence[str], failure: str, *, workspace_is_the_gpu: bool = False
) -> None:
    """Raises GpuOutOfMemory, or MemoryError for the host's, if that is why a call failed.

    `failure` begins the cause, as in "TensorRT 10.3 cannot load the engine". With
    `workspace_is_the_gpu`, a layer that outgrows the workspace has outgrown the GPU.
    """
    tactic, fatal = _decisive(errors)
    forms = [_HOST_IS_FULL, _GPU_IS_FULL, *[_PAST_WORKSPACE] * workspace_is_the_gpu]
    for form in forms:
        if found := [plain(text) for text in (*tactic, *fatal) if form.search(text)]:
            if form is _HOST_IS_FULL:
                raise MemoryError(f"{failure}: {found[0]}")
            said = next((text for text in found if re.search(r"\d[ -]?(byte|MB)", text)), found[0])
            cause = f"{failure}, because the GPU has too little memory free: {said}"
            raise GpuOutOfMemory(cause, detail="\n".join(errors))


def _decisive(errors: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Gives the errors of the tactic that was a layer's last, if any, and those that follow."""
    ends = [0, *(index + 1 for index, text in enumerate(errors) if _SKIPPED.search(text))]
    fatal = errors[ends[-1] :]
    if len(ends) > 1 and (not fatal or _NO_TACTIC.search(fatal[0])):
        return errors[ends[-2] : ends[-1]], fatal
    return (), fatal
