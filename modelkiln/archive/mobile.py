"""Rewrites a file from optimize_for_mobile, whose XNNPACK operators torch no longer has.

Each packed weight is pickled as the plain arguments that made it. So its native class is replaced
by a scripted one that keeps those arguments, and each `prepacked::*` call by a scripted function.
"""

from __future__ import annotations

import re
import zipfile
from dataclasses import dataclass
from pathlib import Path

from modelkiln.archive.edited_copy import copy_with
from modelkiln.archive.kind import members
from modelkiln.archive.torchscript import STRING_LITERAL, is_code
from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal

# The debug records point into the code by byte offset, so no replacement may be longer than what
# it replaces. `torch` has no module of this name, so no file of the archive can have it.
_MODULE = "__torch__.torch.mended_"
_NATIVE_CLASSES = "__torch__.torch.classes.xnnpack"
PACKED_CLASSES = f"{_MODULE}.xnnpack"
"""Where the scripted classes are. An instance keeps its arguments in `packed`."""

_IN_CODE = re.compile(
    rf"{STRING_LITERAL}"
    rf"|(?P<classes>{re.escape(_NATIVE_CLASSES)})(?=\.)"
    r"|ops\.prepacked\.(?P<operator>linear|conv2d|conv2d_transpose)_clamp_(?P<step>run|prepack)\("
    r"|(?:ops\.|__torch__\.torch\.classes\.)(?P<gpu>metal|vulkan)(?:_prepack)?\."
)


@dataclass(frozen=True)
class _Operator:
    name: str
    context: str
    geometry: tuple[str, ...]
    """What it packs between the bias and the clamp, in the order of the pickle."""
    call: str

    @property
    def parameters(self) -> dict[str, str]:
        geometry = {name: "int" if name == "groups" else "List[int]" for name in self.geometry}
        clamp = dict.fromkeys(("low", "high"), "Optional[number]")
        return {"weight": "Tensor", "bias": "Optional[Tensor]", **geometry, **clamp}


_OPERATORS = (
    _Operator("linear", "LinearOpContext", (), "linear(x, weight, bias)"),
    _Operator(
        "conv2d",
        "Conv2dOpContext",
        ("stride", "padding", "dilation", "groups"),
        "conv2d(x, weight, bias, stride, padding, dilation, groups)",
    ),
    _Operator(
        "conv2d_transpose",
        "TransposeConv2dOpContext",
        ("stride", "padding", "output_padding", "dilation", "groups"),
        "conv_transpose2d(x, weight, bias, stride, padding, output_padding, groups, dilation)",
    ),
)
_CLASS = """class {context}:
  packed : Tuple[{types}]
  def __getstate__(self: {qualified}) -> Tuple[{types}]:
    return self.packed
  def __setstate__(self: {qualified}, state: Tuple[{types}]) -> NoneType:
    self.packed = state
    return None
"""
_FUNCTIONS = """def {name}_pack({parameters}) -> {qualified}:
  context = {qualified}.__new__({qualified})
  context.packed = ({names})
  return context
def {name}(x: Tensor, context: {qualified}) -> Tensor:
  {names}, = context.packed
  y = torch.{call}
  if torch.__isnot__(low, None):
    y = torch.clamp_min(y, unchecked_cast(number, low))
  if torch.__isnot__(high, None):
    y = torch.clamp_max(y, unchecked_cast(number, high))
  return y
"""


def mended(path: Path, destination: Path) -> Path:
    """`path` itself if there is nothing to rewrite."""
    with zipfile.ZipFile(path) as archive:
        found, replaced = members(archive), {}
        for name, info in found.items():
            if is_code(name):
                old = archive.read(info).decode("latin-1")  # one character for each byte
                if (new := _IN_CODE.sub(_plain, old)) != old:
                    replaced[info.filename] = new.encode("latin-1")
        if not replaced:
            return path
        for info in (found["data.pkl"], found["constants.pkl"]):
            # A pickle names the classes for its objects, and again in its containers' type tags.
            pickled = archive.read(info)
            replaced[info.filename] = pickled.replace(
                _NATIVE_CLASSES.encode(), PACKED_CLASSES.encode()
            )
        root = found["data.pkl"].filename.removesuffix("data.pkl")
        for module, template in ((PACKED_CLASSES, _CLASS), (_MODULE, _FUNCTIONS)):
            code = "".join(_filled(template, operator) for operator in _OPERATORS)
            replaced[f"{root}code/{module.replace('.', '/')}.py"] = code.encode()
        return copy_with(archive, replaced, destination)


def replaced_operator(function: str) -> str | None:
    """The operator that a function of this qualified name stands in for."""
    module, _, name = function.rpartition(".")
    step = "prepack" if name.endswith("_pack") else "run"
    return f"prepacked::{name.removesuffix('_pack')}_clamp_{step}" if module == _MODULE else None


def _plain(match: re.Match[str]) -> str:
    if match["gpu"]:
        raise Refusal(
            Code.UNSUPPORTED_ARCHIVE,
            f"The file was optimised for the {match['gpu'].title()} back end of PyTorch Mobile, "
            "whose operators cannot be rewritten here.",
            "Upload the model as it was before optimize_for_mobile, or optimised with "
            "backend='CPU'.",
        )
    if match["classes"]:
        return PACKED_CLASSES
    if match["operator"]:
        suffix = "_pack" if match["step"] == "prepack" else ""
        return f"{_MODULE}.{match['operator']}{suffix}(".ljust(len(match[0]))
    return match[0]


def _filled(template: str, operator: _Operator) -> str:
    types = operator.parameters
    # torch leaves out a call's last arguments where they are the defaults.
    defaults = ("low", "high") if operator.geometry else ("bias", "low", "high")
    parameters = (f"{n}: {t}{'=None' if n in defaults else ''}" for n, t in types.items())
    return template.format(
        name=operator.name,
        context=operator.context,
        qualified=f"{PACKED_CLASSES}.{operator.context}",
        parameters=", ".join(parameters),
        names=", ".join(types),
        types=", ".join(types.values()),
        call=operator.call,
    )
