"""Applies one of torch's operators to lifted values: by folding it, or by its rule."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch

from modelkiln.tensors.builder import builder
from modelkiln.tensors.composites import Complex, Composite, DynamicList, Quantized, from_torch
from modelkiln.tensors.errors import Draws, NoRule, Raised
from modelkiln.tensors.operators import RULES, complex_numbers, quantized
from modelkiln.tensors.symbols import Sym, static
from modelkiln.tensors.tensor import Tensor

SCALAR_TYPES = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16]
SCALAR_TYPES += [torch.float32, torch.float64, torch.complex32, torch.complex64, torch.complex128]
SCALAR_TYPES += [torch.bool, torch.qint8, torch.quint8, torch.qint32, torch.bfloat16]

# A folded result is stored in the file, so one that is much larger than its inputs is computed.
_MOST_FOLDED_GROWTH = 1024**2
# torch computes these in float32 for half inputs. Their steps would overflow, or lose their digits.
_ROUNDS_ONCE = re.compile(
    r"(group|instance|linalg_vector)_norm|gelu|mish|softplus|hardswish|var|std|logsumexp"
    r"|scaled_dot_product_attention"
)
_WRITTEN_AS_QDQ = re.compile(r"fake_quant|quantized_decomposed::dequantize")
_OBSERVES = "aten::fused_moving_avg_obs_fake_quant"
_IGNORED = ("layout", "device", "pin_memory", "memory_format", "requires_grad", "non_blocking")


@dataclass(frozen=True)
class Operator:
    schema: Any

    @cached_property
    def name(self) -> str:
        return str(self.schema.name)

    @cached_property
    def overload(self) -> Any:
        space, name = self.name.split("::")
        return getattr(
            getattr(getattr(torch.ops, space), name), self.schema.overload_name or "default"
        )

    @cached_property
    def parameters(self) -> list[tuple[str, bool, bool]]:
        """For each: its name, whether it goes by keyword, and whether it is a type."""
        arguments = self.schema.arguments
        return [(a.name, a.kwarg_only, "ScalarType" in str(a.real_type)) for a in arguments]

    @cached_property
    def written(self) -> list[int]:
        if self.name == _OBSERVES:
            return []  # only an observer that is on writes, and its rule refuses that
        arguments = enumerate(self.schema.arguments)
        return [index for index, a in arguments if a.alias_info and a.alias_info.is_write]

    @cached_property
    def is_view(self) -> bool:
        return not self.written and any(result.alias_info for result in self.schema.returns)

    @cached_property
    def plain_name(self) -> str:
        """Without the namespace of torch's own, and without the marks of writing in place."""
        name = self.name.removeprefix("aten::")
        if self.written == [0]:
            return f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
        return name

    @cached_property
    def rule(self) -> Callable[..., Any] | None:
        return RULES.get(f"{self.plain_name}.{self.schema.overload_name}") or RULES.get(
            self.plain_name
        )

    @cached_property
    def is_random(self) -> bool:
        seeded = torch.Tag.nondeterministic_seeded in self.overload.tags
        return seeded and self.rule is None

    def split(self, arguments: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        positions, keywords = [], {}
        for (name, by_keyword, is_type), value in zip(self.parameters, arguments, strict=False):
            if is_type and isinstance(value, int | Sym):
                value = SCALAR_TYPES[static(value)]
            if by_keyword:
                keywords[name] = value
            else:
                positions.append(value)
        return positions, keywords


@cache
def operator_for(schema: str) -> Operator:
    return Operator(torch._C.parse_schema(schema))


@cache
def operator_of(overload: Any) -> Operator:
    return operator_for(str(overload._schema))


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for part in value:
            yield from leaves(part)
    else:
        yield value


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, list):
        return [mapped(part, change) for part in value]
    if isinstance(value, tuple):
        return tuple(mapped(part, change) for part in value)
    return change(value)


def apply(operator: Operator, arguments: Sequence[Any]) -> Any:
    """The operator's result. For one that writes in place, what it would write."""
    if operator.is_random:
        raise Draws("it draws random numbers")
    found = list(leaves(list(arguments)))
    if not any(map(_varies, found)) and not _stays_quantized(operator):
        with suppress(NoRule):
            result = fold(operator, arguments)
            if operator.rule is None or _bytes(result) <= _bytes(found) + _MOST_FOLDED_GROWTH:
                return result
    positions, keywords = operator.split(arguments)
    outs = {operator.parameters[index][0] for index in operator.written}
    keywords = {k: v for k, v in keywords.items() if k not in _IGNORED and k not in outs}
    if complex_numbers.wanted([*found, *positions, *keywords.values()]):
        return complex_numbers.apply(operator.plain_name, operator.rule, positions, keywords)
    if operator.name.startswith("aten::") and any(isinstance(x, Quantized) for x in found):
        return quantized.apply(operator.plain_name, operator.rule, positions, keywords)
    if operator.rule is None:
        raise NoRule("it has no ONNX form")
    if _ROUNDS_ONCE.fullmatch(operator.plain_name) and _is_half(positions[0]):
        wide = mapped(positions, lambda x: x.to(torch.float32) if _is_half(x) else x)
        result = operator.rule(*wide, **keywords)
        return result if keywords.get("dtype") else result.to(positions[0].dtype)
    return operator.rule(*positions, **keywords)


def _is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)


def fold(operator: Operator, arguments: Sequence[Any]) -> Any:
    """Runs the operator itself, which is as faithful as can be."""
    values = [mapped(argument, _to_torch) for argument in arguments]
    for index in operator.written:
        values[index] = mapped(values[index], torch.clone)
    positions, keywords = operator.split(values)
    # Python cannot pass a list to these, as their schemas leave its items' type open.
    from_list = operator.plain_name in ("tensor", "as_tensor")
    try:
        if from_list:
            result = torch.as_tensor(positions[0], dtype=keywords["dtype"]).clone()
        else:
            result = operator.overload(*positions, **keywords)
    except (RuntimeError, IndexError, ValueError, ZeroDivisionError) as error:
        if "\nDeclaration: " in str(error):  # the call was at fault, and the model would not raise
            raise NoRule("it cannot be run in advance") from error
        raise Raised(str(error)) from error
    return mapped(result, lambda x: from_torch(x) if isinstance(x, torch.Tensor) else x)


def _stays_quantized(operator: Operator) -> bool:
    """Whether it must go to its rule even for a weight, which folding would leave in floats."""
    if operator.name == _OBSERVES:
        return True  # running it would write to the model's own scales
    has_nodes = builder().writes_qdq and _WRITTEN_AS_QDQ.search(operator.name)
    return bool(has_nodes) or operator.name.startswith("quantized::")


def _varies(value: Any) -> bool:
    if isinstance(value, Complex):
        return any(map(_varies, value.parts))
    if isinstance(value, Tensor):
        return value.constant is None
    return isinstance(value, Sym | Composite | DynamicList)


def _to_torch(value: Any) -> Any:
    if isinstance(value, Complex):
        return torch.complex(*map(_to_torch, value.parts))
    return value.constant if isinstance(value, Tensor) else value


def _bytes(value: Any) -> int:
    return sum(x.numel * x.dtype.itemsize for x in leaves(value) if isinstance(x, Tensor))
