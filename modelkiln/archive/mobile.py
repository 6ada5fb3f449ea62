"""Mends a file that went through optimize_for_mobile, whose XNNPACK operators torch no longer has.

Each packed weight is pickled as the plain arguments that made it. So its native class is replaced
by a scripted one that keeps those arguments, and each `prepacked::*` call by a call of its method.
"""

from __future__ import annotations

import re
import zipfile
from pathlib import Path

from modelkiln.archive.editing import copy_with
from modelkiln.archive.kind import members

# Of one length: the debug records point into the code by byte offset.
_NATIVE, _SCRIPTED = b"__torch__.torch.classes.xnnpack", b"__torch__.torch.mended_.xnnpack"
_FILE = "code/__torch__/torch/mended_/xnnpack.py"
_CALL = re.compile(rb"ops\.prepacked\.(\w+)_clamp_(run|prepack)\(")
_WEIGHTS = "weight: Tensor, bias: Optional[Tensor]"
_GEOMETRY = "stride: List[int], padding: List[int], {}dilation: List[int], groups: int"
_CLAMP = "low: Optional[number], high: Optional[number]"
_OPERATORS = {
    "linear": ("LinearOpContext", f"{_WEIGHTS}, {_CLAMP}", "linear(x, weight, bias)"),
    "conv2d": (
        "Conv2dOpContext",
        f"{_WEIGHTS}, {_GEOMETRY.format('')}, {_CLAMP}",
        "conv2d(x, weight, bias, stride, padding, dilation, groups)",
    ),
    "conv2d_transpose": (
        "TransposeConv2dOpContext",
        f"{_WEIGHTS}, {_GEOMETRY.format('extra: List[int], ')}, {_CLAMP}",
        "conv_transpose2d(x, weight, bias, stride, padding, extra, groups, dilation)",
    ),
}
_TEMPLATE = """class {name}:
  packed : Tuple[{types}]
  def __getstate__(self: {qualified}) -> Tuple[{types}]:
    return self.packed
  def __setstate__(self: {qualified}, state: Tuple[{types}]) -> NoneType:
    self.packed = state
    return None
def {short}_pack({parameters}) -> {qualified}:
  context = {qualified}.__new__({qualified})
  context.packed = ({names})
  return context
def {short}(x: Tensor, context: {qualified}) -> Tensor:
  {names}, = context.packed
  y = torch.{call}
  if torch.__isnot__(low, None):
    y = torch.clamp_min(y, unchecked_cast(number, low))
  if torch.__isnot__(high, None):
    y = torch.clamp_max(y, unchecked_cast(number, high))
  return y
"""
_SHORT_FILE, _SHORT_MODULE = "code/__torch__/xnn.py", "__torch__.xnn"


def mended(path: Path, destination: Path) -> Path:
    """`path` itself if there is nothing to mend."""
    with zipfile.ZipFile(path) as archive:
        found, replaced = members(archive), {}
        for name, info in found.items():
            if name in ("data.pkl", "constants.pkl") or name.endswith(".py"):
                old = archive.read(info)
                new = _CALL.sub(_plain_call, old).replace(_NATIVE, _SCRIPTED)
                if new != old:
                    replaced[info.filename] = new
        if not replaced:
            return path
        root = found["data.pkl"].filename.removesuffix("data.pkl")
        classes, _, functions = zip(
            *(_code(op).partition("\ndef ") for op in _OPERATORS), strict=True
        )
        replaced[root + _FILE] = "\n".join([*classes, ""]).encode()
        replaced[root + _SHORT_FILE] = "".join(f"def {text}" for text in functions).encode()
        return copy_with(archive, replaced, destination)


def _plain_call(match: re.Match[bytes]) -> bytes:
    function = match[1].decode() + ("_pack" if match[2] == b"prepack" else "")
    return f"{_SHORT_MODULE}.{function}(".encode().ljust(len(match[0]))


def _code(operator: str) -> str:
    name, parameters, call = _OPERATORS[operator]
    names, types = zip(*(part.split(": ") for part in parameters.split(", ")), strict=True)
    return _TEMPLATE.format(
        name=name,
        qualified=f"{_SCRIPTED.decode()}.{name}",
        short=operator,
        parameters=parameters,
        names=", ".join(names),
        types=", ".join(types),
        call=call,
    )
