"""Runs a torch model with other rounding, or with its ties broken in another way.

A tensor that no operator has rounded is the same to the last bit in every runtime. It gets no
noise, so a comparison of an input with a constant, or of a ReLU's zeros, excuses nothing.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from modelkiln.graph.feeds import Feed
from modelkiln.sources.base import Source
from modelkiln.sources.operator_watch import Watcher, is_plain, tensors_in
from modelkiln.verify.noise import LAST_BITS, Noise, Outcome

# These are too slow or too large in float64, and round in some runtime whatever they are given.
_HEAVY = re.compile(r"convolution|mm$|attention|rnn|transformer")
# Runtimes write these as several steps, so even whole numbers do not come out exact.
_STATISTICS = re.compile(
    r"norm|::(var|std|mean)|avg_pool|upsample_(bi|tri|linear)|linalg|dist|fft|stft"
)
_MOVES = {f"aten::{name}" for name in ("cat", "clone", "embedding", "gather", "index", "stack")}
_COMPARISONS = {f"aten::{name}" for name in ("gt", "ge", "lt", "le")}
_STEPS = re.compile(
    r"::(round|floor|ceil|trunc|sign|argmax|argmin|bucketize|searchsorted|histc|floor_divide)$"
    r"|::(fake_)?quantize_per"
)
_ORDERS = {f"aten::{name}" for name in ("sort", "topk", "kthvalue", "median", "mode")}
_EXTREMES = {"aten::max", "aten::min"}
_SOLVERS = re.compile(r"linalg_(inv|solve|lu_factor|cholesky)_ex$|linalg_lu$")
_SINGULAR = 1e-6
_MOST_IN_FLOAT64 = 2**25


@dataclass(frozen=True)
class TorchModel:
    source: Source

    def run(self, feed: Feed, noise: Noise) -> Outcome:
        with (run := _Run(noise)):
            results = self.source.run(feed)
        return Outcome(results, run.has_open_choices, run.has_decisions, run.is_singular)


def in_onnx_order() -> Watcher:
    """A context in which a model puts the first of equal values first, as ONNX does."""
    return _Run(Noise())


class _Run(Watcher):
    def __init__(self, noise: Noise) -> None:
        super().__init__()
        self._noise, self._generator = noise, torch.Generator().manual_seed(noise.seed)
        self._rounded: set[int] = set()
        """The addresses of the memory that holds rounded values."""
        self.has_open_choices = self.has_decisions = self.is_singular = False

    def call(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operands = list(tensors_in((args, kwargs)))
        if self._noise == Noise() and _needs_full_rank(name, kwargs):
            self.is_singular |= _is_singular(args[0])
        if func.is_view or not operands or _only_moves(name, args, kwargs):
            result, rounds = func(*args, **kwargs), False
        elif (result := self._decided(name, func, args, kwargs)) is not None:
            rounds = False
        else:
            result, rounds = self._computed(name, func, args, kwargs)
        is_rounded = rounds or any(map(self._is_rounded, operands))
        for tensor in tensors_in(result):
            mark = self._rounded.add if is_rounded else self._rounded.discard
            mark(tensor.untyped_storage().data_ptr())
        return result

    def _is_rounded(self, tensor: Any) -> bool:
        return _is_float(_parts(tensor)) and tensor.untyped_storage().data_ptr() in self._rounded

    def _computed(self, name: str, func: Any, args: Any, kwargs: Any) -> tuple[Any, bool]:
        """The result, and whether the operator rounded it."""
        always = bool(_HEAVY.search(name) or _STATISTICS.search(name))
        is_needed = not _HEAVY.search(name) and (self._noise.in_float64 or not always)
        precise = _in_float64(name, func, args, kwargs) if is_needed else None
        result = func(*args, **kwargs)
        floats = _floats_in(result)
        if precise is not None and [t.shape for t in precise] != [t.shape for t in floats]:
            precise = None
        pairs = list(zip(floats, precise or (), strict=False))
        inexact = [(own.double() != other) & ~other.isnan() for own, other in pairs]
        is_foreign = not name.startswith("aten::")
        rounds = bool(floats) and (always or is_foreign or any(bool(m.any()) for m in inexact))
        if rounds and self._noise.in_float64:
            for own, other in pairs:
                own.copy_(other)
        elif rounds and self._noise.rounding:
            is_pointwise = torch.Tag.pointwise in func.tags
            if not (is_pointwise or func._schema.is_mutable):
                wholes = bool(_STATISTICS.search(name))
                args, kwargs = pytree.tree_map(lambda x: self._operand(x, wholes), (args, kwargs))
                result = func(*args, **kwargs)
            for index, own in enumerate(_floats_in(result)):
                where = inexact[index] if inexact and not always else ~_may_be_exact(own)
                own.copy_(torch.where(where, self._jittered(own), own))
        return result, rounds

    def _operand(self, value: Any, also_whole_numbers: bool) -> Any:
        """Large weights would only cost time, and kernels widen half-precision ones exactly."""
        if (parts := _parts(value)) is not value:
            return torch.view_as_complex(self._operand(parts, also_whole_numbers).contiguous())
        if not _is_float(value):
            return value
        if value.requires_grad and (value.numel() > 2**20 or value.element_size() < 4):
            return value
        noisy = self._jittered(value)
        return noisy if also_whole_numbers else torch.where(_may_be_exact(value), value, noisy)

    def _jittered(self, tensor: Tensor) -> Tensor:
        size = LAST_BITS if tensor.element_size() >= 4 else torch.finfo(tensor.dtype).eps / 2
        factor = torch.randn(tensor.shape, generator=self._generator) * size
        noisy = torch.addcmul(tensor, tensor, factor.to(tensor.dtype))
        return torch.where(noisy.isfinite(), noisy, tensor)

    def _decided(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        """The result of an operator that decides something, and None for any other."""
        if func._schema.is_mutable or not args or not is_plain(first := args[0]):
            return None
        if name in _COMPARISONS:
            noisy = func(*map(self._near, args), **kwargs)
            return torch.where(first == args[1], func(*args, **kwargs), noisy)
        if name == "torchvision::nms":
            order = self._order(args[1], 0)
            return order[func(self._near(first)[order], self._key(args[1])[order], args[2])]
        if name in _ORDERS | _EXTREMES and len(func._schema.returns) == 2 and first.dim():
            return self._chosen(name, func, args, kwargs)
        if _STEPS.search(name) or (name == "aten::div" and kwargs.get("rounding_mode")):
            return func(self._key(first), *args[1:], **kwargs)
        to = kwargs.get("dtype") if name == "aten::_to_copy" and _is_float(first) else None
        if to is not None and not (to.is_floating_point or to.is_complex or to == torch.bool):
            return func(self._in_range(self._key(first), torch.iinfo(to)), **kwargs)
        return None

    def _chosen(self, name: str, func: Any, args: Any, kwargs: Any) -> tuple[Tensor, Tensor]:
        """Values and their places. The values are the operand's own, with no noise."""
        given = {a.name: a.default_value for a in func._schema.arguments} | kwargs
        given |= zip((a.name for a in func._schema.arguments), args, strict=False)
        values, axis = args[0], given["dim"]
        is_open = name in _ORDERS and not given.get("stable")
        order = self._order(values, axis) if is_open else torch.arange(values.shape[axis])
        key = self._key(values).index_select(axis, order)
        if name in ("aten::topk", "aten::sort"):  # torch's own put equal values in any order
            falls = given["largest" if name == "aten::topk" else "descending"]
            places = key.argsort(dim=axis, descending=falls, stable=True)
            places = places.narrow(axis, 0, given.get("k", values.shape[axis]))
        else:
            places = func(key, *args[1:], **kwargs)[1]
        places = order[places].contiguous()
        if places.dim() == values.dim():
            return values.gather(axis, places), places
        return values.gather(axis, places.unsqueeze(axis)).squeeze(axis), places

    def _order(self, values: Tensor, axis: int) -> Tensor:
        """The order in which equal values are met."""
        ordered, count = values.sort(axis)[0], values.shape[axis]
        if count > 1 and bool((ordered.diff(dim=axis) == 0).any()):
            self.has_open_choices = True
        if not self._noise.shuffled:
            return torch.arange(count)
        if self._noise.seed == 1:
            return torch.arange(count).flip(0)
        return torch.randperm(count, generator=self._generator)

    def _key(self, values: Tensor) -> Tensor:
        """What a decision reads. Where NaN goes in an order, and what it casts to, is open."""
        if _is_float(values) and bool(values.isnan().any()):
            self.has_open_choices = True
            if self._noise.shuffled:
                return values.masked_fill(values.isnan(), (0, -math.inf)[self._noise.seed % 2])
        return cast(Tensor, self._near(values))

    def _in_range(self, values: Tensor, limits: torch.iinfo) -> Tensor:
        """A processor wraps a float that an integer type cannot hold, and a GPU saturates it."""
        if not bool(((values <= limits.min - 1.0) | (values >= limits.max + 1.0)).any()):
            return values
        self.has_open_choices = True
        ends = (float(limits.min), math.nextafter(limits.max + 1.0, 0))
        return values.double().clamp(*ends) if self._noise.shuffled else values

    def _near(self, values: Any) -> Any:
        if not (_is_float(values) and self._is_rounded(values)) or not values.numel():
            return values
        self.has_decisions = True
        of_value, of_largest = self._noise.decisions
        if not (of_value or of_largest):
            return values
        sizes = values.abs().nan_to_num(0, 0, 0)
        sizes = sizes * (sizes < 1e8)  # a mask's filler is no measure of the rest
        bound = (of_value * sizes + of_largest * sizes.max()) * (values != 0)
        shares = torch.rand(values.shape, generator=self._generator) * 2 - 1
        return values + (bound * shares).to(values.dtype)


def _only_moves(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether it is known to round nothing, which spares computing it again in float64."""
    if name == "aten::_to_copy" and kwargs.get("dtype") == torch.float32:
        return _is_float(args[0]) and args[0].element_size() <= 4
    return name in _MOVES


def _is_float(value: Any) -> bool:
    return is_plain(value) and bool(value.is_floating_point())


def _parts(value: Any) -> Any:
    """A complex tensor as pairs of floats, in the same memory."""
    is_complex = is_plain(value) and value.is_complex() and not value.is_conj()
    return torch.view_as_real(value) if is_complex else value


def _floats_in(result: Any) -> list[Tensor]:
    return [*filter(_is_float, map(_parts, tensors_in(result)))]


def _needs_full_rank(name: str, kwargs: dict[str, Any]) -> bool:
    """A pseudo-inverse does too if its cut-off is below float32's rounding, as `pinverse`'s is."""
    cutoff = kwargs.get("rtol") if name == "aten::linalg_pinv" else None
    return bool(_SOLVERS.search(name) or (cutoff is not None and (cutoff < 2.0**-24).any()))


def _is_singular(matrices: Tensor) -> bool:
    if not (matrices.numel() and matrices.isfinite().all()):
        return False
    values = torch.linalg.svdvals(matrices)
    return bool((values[..., -1] <= _SINGULAR * values[..., 0]).any())


def _may_be_exact(values: Tensor) -> Tensor:
    """A small whole number is likelier an index, a count or a pixel than a rounded value."""
    return (values == values.round()) & (values.abs() <= 2**12)


def _in_float64(name: str, func: Any, args: Any, kwargs: Any) -> list[Tensor] | None:
    """The operator's float results. It works on copies, so it may be one that writes."""
    operands = list(tensors_in((args, kwargs)))
    is_too_large = sum(tensor.numel() for tensor in operands) > _MOST_IN_FLOAT64
    is_repeatable = torch.Tag.nondeterministic_seeded not in func.tags and "empty" not in name
    if is_too_large or not (name.startswith("aten::") and is_repeatable):
        return None
    widens_integers = name == "aten::div" and not kwargs.get("rounding_mode")
    if not (widens_integers or any(map(_is_float, operands))):
        return None

    def wide(value: Any) -> Any:
        if _is_float(value) or (widens_integers and is_plain(value)):
            return value.to(torch.float64, copy=True)
        return value.clone() if is_plain(value) and func._schema.is_mutable else value

    args, kwargs = pytree.tree_map(wide, (args, kwargs))
    try:
        return _floats_in(func(*args, **kwargs))
    except RuntimeError:  # some kernels have no float64
        return None
