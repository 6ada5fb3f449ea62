"""Looks for inputs on which a model's masks select nothing or all, since random ones seldom do."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from modelkiln.contracts.dimensions import ShapeRange, Sizes
from modelkiln.contracts.inputs import Input
from modelkiln.graph.feeds import Array, Feed
from modelkiln.sources.base import Results
from modelkiln.sources.operator_watch import Watcher
from modelkiln.verify import kinds
from modelkiln.verify.patterns import Pattern
from modelkiln.verify.rejections import EMPTY

FULL, EXTREME = "everything selected", "values close together"
_IN_TORCH = {f"aten::{name}" for name in ("nonzero", "nonzero_numpy", "argwhere", "where")}
_IN_TORCH |= {"aten::masked_select", "aten::index"}
IN_ONNX = {"NonZero", "Compress", "NonMaxSuppression"}
_ORDERED = {"aten::sort": 0, "aten::topk": 0, "torchvision::nms": 1}
_TIE = 1e-6
# Values that are close but not equal come first, since equal ones tie in every sort.
_SPREADS = (0.02, 0)
_FAR = 8  # standard deviations, for an input with no bounds


class _Watch(Watcher):
    def __init__(self) -> None:
        super().__init__()
        self.masks: list[tuple[int, int]] = []
        """How many each one kept, and of how many."""
        self.is_sound = True
        """Whether the model ran, and put nothing in order that rounding could reorder."""

    def call(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        masks = []
        if name == "aten::index":
            masks = [index for index in args[1] if index is not None and index.dtype == torch.bool]
        elif name in ("aten::nonzero", "aten::masked_select"):
            masks = [args[name == "aten::masked_select"]]
        elif name in _ORDERED and (scores := args[_ORDERED[name]].flatten().double()).numel() > 1:
            self.is_sound &= bool(scores.sort()[0].diff().min() > _TIE * scores.abs().max())
        self.masks += [(int(mask.count_nonzero()), mask.numel()) for mask in masks]
        return func(*args, **kwargs)

    def ends(self) -> set[tuple[str, int]]:
        masks = list(enumerate(self.masks))
        full = {(FULL, index) for index, (kept, of) in masks if kept == of and self.is_sound}
        return full | {(EMPTY, index) for index, (kept, _) in masks if not kept}


def feeds(
    run: Callable[[Feed], Results],
    shapes: ShapeRange,
    usual: Feed,
    operators: Collection[str],
    ends: Sequence[Sizes] = (),
) -> list[tuple[str, Feed]]:
    """Labelled inputs. Each at the usual shape empties or fills a selection that others did not.

    At each of `ends` there is one more, on which a selection is empty.
    """
    if not IN_ONNX.isdisjoint(operators):
        return by_outputs(run, shapes, usual, ends)
    if _IN_TORCH.isdisjoint(operators):
        return []

    def watched(feed: Feed) -> _Watch:
        try:
            with (watch := _Watch()):
                run(feed)
        except Exception:  # a model that fails on an empty selection is worth knowing of
            watch.is_sound = False
        return watch

    first, found = watched(usual), []
    wanted = set(itertools.product((EMPTY, FULL), range(len(first.masks)))) - first.ends()
    for feed in _candidates(shapes, usual, *_SPREADS) if wanted else ():
        if new := wanted & watched(feed).ends():
            found.append((EMPTY if any(end == EMPTY for end, _ in new) else FULL, feed))
            if not (wanted := wanted - new):
                break

    def empties(feed: Feed) -> bool:
        watch = watched(feed)
        return watch.is_sound and any(end == EMPTY for end, _ in watch.ends())

    return found + _at_ends(shapes, usual, ends if first.masks else (), empties)


def _at_ends(
    shapes: ShapeRange, usual: Feed, ends: Sequence[Sizes], empties: Callable[[Feed], bool]
) -> list[tuple[str, Feed]]:
    found = (
        next(filter(empties, _candidates(shapes, usual, *_SPREADS, at=end)), None) for end in ends
    )
    return [(EMPTY, feed) for feed in found if feed is not None]


def by_outputs(
    run: Callable[[Feed], Results], shapes: ShapeRange, usual: Feed, ends: Sequence[Sizes]
) -> list[tuple[str, Feed]]:
    """Only an ONNX file's outputs can be watched, so all inputs near an end are taken."""

    def empty_outputs(feed: Feed) -> int | None:
        with suppress(Exception):
            return sum(not array.size for array in run(feed).values())
        return None

    most, found = empty_outputs(usual) or 0, []
    for spread in _SPREADS:
        for feed in _candidates(shapes, usual, spread):
            if (empty := empty_outputs(feed)) is not None and (spread or empty > most):
                found.append((EMPTY if empty > most else EXTREME, feed))
                most = max(most, empty)
    return found + _at_ends(
        shapes, usual, ends if most else (), lambda feed: bool(empty_outputs(feed))
    )


def _candidates(
    shapes: ShapeRange, usual: Feed, *spreads: float, at: Sizes | None = None
) -> Iterator[Feed]:
    rng, at = np.random.default_rng(2), at or {}
    for spread, place in itertools.product(spreads, (0, 1, 0.5)):
        yield {i.name: _near(i, shapes, at, usual, place, spread, rng) for i in shapes.inputs}


def _near(
    item: Input,
    shapes: ShapeRange,
    at: Sizes,
    usual: Feed,
    place: float,
    spread: float,
    rng: np.random.Generator,
) -> Array:
    shape, within = shapes.shapes_at(at)[item.name], kinds.range_at(item, shapes, at)
    if item.values == "samples":
        return kinds.resized(usual[item.name], shape)
    least, most = within.low, within.high
    if within.basis == "default":
        least, most = max(least, -_FAR), min(most, _FAR)
    if "float" in item.element_type:
        array = least + (most - least) * (place + spread * (rng.random(shape) - place))
    else:
        array = np.full(shape, least + int((most - least) * place))
    pattern = Pattern(texture="highest" if place else "lowest")
    return kinds.formed(item, np.asarray(array, item.array_type), within, pattern, 0)
