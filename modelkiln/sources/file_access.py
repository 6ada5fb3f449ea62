"""Refuses a model that reads or writes files, before any of it runs.

Confinement is what keeps files safe. This gives the failure its code and the user's line.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pickle import UnpicklingError
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest import mock

import torch
from torch._dynamo.decorators import _DimRange
from torch._export.serde.serialize import _reconstruct_fake_tensor
from torch.export.pt2_archive import _package
from torchvision import tv_tensors

from modelkiln.archive.torchscript import STRING_LITERAL
from modelkiln.contracts import frames
from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal, gist
from modelkiln.contracts.report import Location
from modelkiln.sources.script_program import ScriptProgram, nodes_in, place_of
from modelkiln.sources.switches import is_switched_off

OPERATORS = {
    "aten::from_file": "reads",
    "aten::save": "writes",
    "image::read_file": "reads",
    "image::write_file": "writes",
    "debugprims::load_tensor": "reads",
}
_IN_CODE = {re.sub(r"ops.aten", "torch", f"ops.{op}").replace("::", "."): op for op in OPERATORS}
_CALL = re.compile(rf"\b({'|'.join(map(re.escape, _IN_CODE))})\(")
_DENIED = re.compile(r"Permission denied|File \S+ cannot be opened")
_UNWRAP = (
    "Its weights are torchao's tensor subclasses. Export it with plain tensors in their place:\n"
    "    from torch._functorch._aot_autograd import subclass_parametrization as subclasses\n"
    "    subclasses.unwrap_tensor_subclass_parameters(model)\n"
    "    program = torch.export.export(model, example).run_decompositions()"
)
_OF_TENSORS: list[Any] = [
    _reconstruct_fake_tensor,
    _DimRange,  # what mark_dynamic leaves on an example input
    *(tv_tensors.Image, tv_tensors.Mask, tv_tensors.Video),
]


def refusal(operator: str, location: Location | None) -> Refusal:
    reads = OPERATORS[operator] == "reads"
    return Refusal(
        Code.FILE_ACCESS,
        f"The model {OPERATORS[operator]} a file ({operator}), which a converted model cannot do.",
        "Load the data in __init__ and keep it with register_buffer, or make it an input."
        if reads
        else "Return the value from the model, and save it in the caller.",
        op=operator,
        location=location,
    )


def was_denied(error: Exception) -> bool:
    """Whether confinement stopped what no check here had seen."""
    return bool(_DENIED.search(gist(error)))


def denied(error: Exception) -> Refusal:
    return Refusal(
        Code.FILE_ACCESS,
        f"Loading the model tried to open a file outside the job: {gist(error)}",
        "Keep all that the model needs in its own weights and buffers.",
        location=frames.locate(frames.frames(str(error))),
    )


def check_loading(files: Mapping[str, str]) -> None:
    """Loading runs each __setstate__, and whatever that calls."""
    code = {name: re.sub(STRING_LITERAL, '""', text) for name, text in files.items()}
    if not any("def __setstate__" in text for text in code.values()):
        return
    for name, text in code.items():
        if call := _CALL.search(text):
            line = text.count("\n", 0, call.start())
            source = files[name].split("\n")[line].strip()[:500]
            place = Location(file=name, line=line + 1, source=source, archived=True)
            raise refusal(_IN_CODE[call[1]], place)


def check_script(program: ScriptProgram) -> None:
    for site in program.sites:
        if site.node.kind() in OPERATORS and not is_switched_off(site, program):
            raise refusal(site.node.kind(), site.location())
    if _has_hidden_calls(program):
        for node in (node for graph in program.graphs() for node in nodes_in(graph)):
            if node.kind() in OPERATORS:
                raise refusal(node.kind(), place_of(node))


def _has_hidden_calls(program: ScriptProgram) -> bool:
    """Hooks, forks and calls through an interface, which `sites` does not follow."""
    module = program.module._c
    return bool(module._get_forward_hooks() or module._get_forward_pre_hooks()) or any(
        site.node.kind() in ("prim::fork", "prim::awaitable")
        or (site.node.kind() == "prim::CallMethod" and not program.callee(site.node))
        for site in program.sites
    )


@contextmanager
def tensors_only() -> Iterator[None]:
    """torch.export.load would unpickle any object in the file, and load its compiled libraries."""

    def refuse(*_: Any) -> NoReturn:
        raise UnpicklingError("a constant is a pickled Python object")

    with (
        mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"),
        mock.patch.object(_package, "pickle", SimpleNamespace(loads=refuse)),
        mock.patch.object(_package, "_load_aoti"),
        torch.serialization.safe_globals(_OF_TENSORS),
    ):
        try:
            yield
        except UnpicklingError as error:
            named = re.search(r"GLOBAL ([\w.]{1,200})", str(error))
            raise Refusal(
                Code.FILE_ACCESS,
                f"The file holds a pickled Python object{f' ({named[1]})' if named else ''}. "
                "Loading one can run any code, so only plain tensors are loaded.",
                _UNWRAP
                if named and named[1].startswith("torchao.")
                else "Export the model with plain tensors as its weights and constants.",
            ) from None
