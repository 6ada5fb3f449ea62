"""Measures a quantized graph's output against the model's, and holds it to an accuracy budget.

The budget is judged for each output, over the held-out samples together:

- `error` is the RMS error over the output's standard deviation. Each channel's error over its own
  scale is bounded too, so that a score is not hidden by boxes in pixels beside it.
- `cosine` is the cosine similarity.
- `top1` is the share of places with the same largest class, or of equal values for integers.
- `boxes` is the share of a detector's boxes that match. The other bounds then hold over the pairs.

Giving `error` or `cosine` replaces both defaults, and `top1` alone adds to them. By default, close
calls between classes may change and clear decisions may not. Setting `top1`, or an `error` or
`cosine` that is wider than the default, replaces that rule.

The device bundle ships this file beside check.py, so it keeps to Python 3.6 and to numpy.
"""

import math
from collections import defaultdict, namedtuple
from typing import Any

import numpy as np

ERROR, COSINE, EQUAL_INTEGERS, BOXES = 0.15, 0.99, 0.95, 0.9
DEFAULT = {"error": ERROR, "cosine": COSINE, "top1": None}
FEWEST_VALUES = 4
"""A channel's own scale is taken from at least so many values."""
_FILLER_RTOL = 1e-2
_SMALLEST_MASK = 9000
_NO_SPREAD = 1e-12

_FEW_CHANNELS, _MOST_CHANNELS = 16, 1 << 16
_NOISY_CHANNELS = 0.01
_MOSTLY_ZEROS = 0.75
_LEAST_SCALE_OF_A_SCORE = 0.05

_MOST_DECISIONS = 1 << 16
_NEVER_CLEAR, _ALWAYS_CLEAR = 0.15, 0.3
"""Margins, as shares of the scores' spread. Between the two, the median margin decides."""
_RECTIFIED = 0.1
"""A map with this share of zeros holds features after a ReLU, and no scores of classes."""
_CLEAR_CHANGES = 0.002
"""Among the millions of decisions in a segmentation, noise has a few outliers."""

_SAME_BOX = 0.5
"""The least overlap of two boxes that match, over their union."""
_LEAST_WEIGHT = 0.1
"""Of a box with the lowest score, beside one with the highest."""

Detections = namedtuple("Detections", "boxes form scores labels others")
"""Names a detector's outputs. `form` is corners or centre. `others` have a row for each box."""


class Tally:
    """Sums over the samples of one output."""

    def __init__(self, name: str) -> None:
        self.name, self._is_float = name, True
        self._sums = np.zeros(6)
        self._choices = self._same_choices = 0
        self._channels, self._decisions = _Channels(), _Decisions()
        self._boxes: list[Any] = []

    def add_matches(self, *sides: Any) -> None:
        """Each side is a row of the boxes' scores, over a row that tells which of them matched."""
        self._boxes.append(sides)

    def add(self, got: Any, wanted: Any) -> None:
        """Adds one sample. The arrays have one shape and type, and `same_fillers` holds."""
        self._is_float = wanted.dtype.kind == "f"
        if self._is_float:
            plain = ~_fillers(wanted)
            a, b = (np.where(plain, each, 0).astype(np.float64) for each in (got, wanted))
            self._sums += _sums(a.ravel(), b.ravel(), plain.sum())
            if not wanted.ndim or not plain.any():
                return
            self._channels.add(a, b, plain)
            axis = 1 if wanted.ndim > 3 else -1  # classes are an image's channels, and else last
            if wanted.shape[axis] < 2 or self._boxes:
                return
            got, wanted = got.argmax(axis), wanted.argmax(axis)
            scores = np.where(plain, b, b[plain].min())
            self._decisions.add(np.moveaxis(scores, axis, -1), got)
        self._choices += wanted.size
        self._same_choices += int(np.sum(got == wanted))

    def figures(self) -> "dict[str, Any]":
        """Gives the fields of a report's OutputAccuracy."""
        found = dict(_overall(self._sums), name=self.name)
        found["top1"] = self._same_choices / self._choices if self._choices else None
        if self._boxes:
            found["top1"], found["boxes"] = None, _matched_share(self._boxes)
        if found["error"] is not None:
            found["worst_channel"] = self._channels.worst(_spread(self._sums))
            found["clear_decisions"], found["clear_changed"] = self._decisions.clear()
        return found


def matched(found: Any, got: Any, wanted: Any, sums: "Tally | None") -> "dict[str, Any] | None":
    """Pairs a detector's boxes with the model's, and gives each of its outputs' paired rows.

    `got` and `wanted` are by name, and `sums` is the boxes' tally. None means that they differ in
    more than their rows.
    """
    names, lead = [found.boxes, *found.others], wanted[found.boxes].ndim - 1
    sides = []
    for outputs in (got, wanted):
        rows = outputs[found.boxes].shape[:lead]
        if any(outputs[n].shape != rows + wanted[n].shape[lead:] for n in names):
            return None
        flat = {
            n: outputs[n].reshape((int(np.prod(rows)), *outputs[n].shape[lead:])) for n in names
        }
        sides.append(_Boxes(found, flat, rows))
    ours, theirs = sides
    pairs = theirs.pairs_with(ours)
    if sums:
        sums.add_matches(ours.outcome(pairs[1]), theirs.outcome(pairs[0]))
    return {name: (ours.outputs[name][pairs[1]], theirs.outputs[name][pairs[0]]) for name in names}


class _Boxes:
    """One side's detections, as rows. Columns after the first four are a score and a label."""

    def __init__(self, found: Any, outputs: "dict[str, Any]", rows: "tuple[int, ...]") -> None:
        self.outputs, table = outputs, outputs[found.boxes].astype(np.float64)
        self.low, self.high, count = table[:, :2], table[:, 2:4], len(table)
        if found.form == "centre":
            self.low, self.high = self.low - self.high / 2, self.low + self.high / 2
        self.scores = table[:, 4] if table.shape[1] > 4 else np.zeros(count)
        self.scores = outputs[found.scores].astype(np.float64) if found.scores else self.scores
        labels = (
            table[:, 5] if table.shape[1] == 6 and not (table[:, 5] % 1).any() else np.zeros(count)
        )
        images = np.arange(count) // max(rows[-1], 1)
        self.kinds = np.stack([images, outputs[found.labels] if found.labels else labels], 1)
        self.is_real = table[:, :4].any(1)  # a model may pad its own rows with zeros

    def pairs_with(self, other: "_Boxes") -> Any:
        """From the top score down, each box takes the best unpaired one of its label and image."""
        is_free, pairs = other.is_real.copy(), []
        areas = (other.high - other.low).prod(1)
        for at in np.argsort(-self.scores, kind="mergesort"):
            low, high = self.low[at], self.high[at]
            common = (np.minimum(high, other.high) - np.maximum(low, other.low)).clip(0).prod(1)
            overlaps = common / np.maximum(areas + (high - low).prod() - common, 1e-30)
            if not (high > low).all():  # a box that was clipped to a line matches by nearness
                apart = np.abs(other.low - low).sum(1) + np.abs(other.high - high).sum(1)
                overlaps = 1 - apart / max(np.abs(high - low).sum(), 1e-30)
            overlaps = np.where(is_free & (other.kinds == self.kinds[at]).all(1), overlaps, 0)
            if self.is_real[at] and overlaps.size and overlaps.max() >= _SAME_BOX:
                pairs.append((at, overlaps.argmax()))
                is_free[overlaps.argmax()] = False
        return np.array(pairs, int).reshape(-1, 2).T

    def outcome(self, paired: Any) -> Any:
        is_paired = np.zeros(len(self.scores))
        is_paired[paired] = 1
        return np.stack([self.scores, is_paired])[:, self.is_real]


def _matched_share(samples: "list[Any]") -> float:
    """The lesser of the two sides'. A box near the lowest score may be cut, and counts less."""
    sides = [np.concatenate(side, 1) for side in zip(*samples)]  # noqa: B905
    scores = np.nan_to_num(sides[1][0])
    low, span = (scores.min(), np.ptp(scores)) if scores.size else (0, 0)
    shares = [1.0]
    for own, is_paired in sides:
        weights = np.clip((np.nan_to_num(own) - low) / (span or np.inf), _LEAST_WEIGHT, 1)
        shares += [float(weights @ is_paired / weights.sum())] if own.size else []
    return min(shares)


def _sums(a: Any, b: Any, count: int) -> Any:
    return np.array([b @ b, a @ a, a @ b, (a - b) @ (a - b), b.sum(), count])


def _spread(sums: Any) -> float:
    """The standard deviation: against zero, logits that all lie near -9 would hide any error."""
    squares, total, count = sums[0], sums[4], sums[5]
    about_mean = squares - total**2 / count
    return math.sqrt((about_mean if about_mean > _NO_SPREAD * squares else squares) / count)


def _overall(sums: Any) -> "dict[str, Any]":
    wanted, got, both, apart, _, count = sums.tolist()
    if not count:
        return {"error": None, "cosine": None}
    if not (wanted and got):  # all zeros on one side, or on both
        return {"error": float(apart > 0), "cosine": float(apart == 0)}
    error = math.sqrt(apart / count) / _spread(sums)
    return {"error": error, "cosine": both / math.sqrt(wanted) / math.sqrt(got)}


class _Channels:
    """Sums for each channel, along every axis that may be one of channels or columns."""

    def __init__(self) -> None:
        self._sums: dict[tuple[int, int], Any] = defaultdict(int)
        self._low, self._high = math.inf, -math.inf

    def add(self, got: Any, wanted: Any, plain: Any) -> None:
        self._low, self._high = min(self._low, wanted.min()), max(self._high, wanted.max())
        terms = (plain, wanted != 0, wanted, wanted**2, (got - wanted) ** 2)
        for axis, size in enumerate(wanted.shape):
            most = _MOST_CHANNELS if axis in (1, wanted.ndim - 1) else _FEW_CHANNELS
            if 1 < size <= most:
                others = tuple(other for other in range(wanted.ndim) if other != axis)
                self._sums[axis, size] += np.array([term.sum(others) for term in terms], float)

    def worst(self, spread: float) -> "dict[str, Any] | None":
        """Finds the channel that is furthest past its bound, but for the noisiest hundredth."""
        found = []
        for (axis, size), (count, nonzero, total, squares, apart) in self._sums.items():
            judged = np.flatnonzero(count >= FEWEST_VALUES)
            if judged.size and spread:
                means = (term[judged] / count[judged] for term in (nonzero, total, squares))
                errors = np.sqrt(apart[judged] / count[judged]) / self._scales(spread, *means)
                at = np.argsort(-errors)[int(_NOISY_CHANNELS * judged.size)]
                place = {"axis": axis, "index": int(judged[at]), "channels": size}
                found.append(dict(place, error=float(errors[at])))
        return max(found, key=_against_the_output) if found else None

    def _scales(self, spread: float, *means: Any) -> Any:
        """Gives a small channel a scale of its own, and the others that of the whole output."""
        nonzero, mean, square = means
        own, size = np.sqrt(np.maximum(square - mean**2, 0)), np.sqrt(square)
        is_small = (own < np.sqrt(np.mean(own**2)) / 4) | (size < spread / 100)
        is_small &= nonzero > 1 - _MOSTLY_ZEROS  # what a ReLU barely lets through is all noise
        scales = np.maximum(own, np.where(is_small, np.minimum(size, spread) / 4, spread))
        if self._low >= 0 and 0.5 < self._high <= 1:  # a rare class's probability is near enough 0
            scales = np.maximum(scales, min(_LEAST_SCALE_OF_A_SCORE, spread))
        return scales


def _allowance(channels: int) -> float:
    """The worst of many channels is worse than their average, by up to this factor."""
    return min(max(math.sqrt(channels / 8), 1), 4)


def _against_the_output(channel: "dict[str, Any]") -> float:
    return float(channel["error"] / _allowance(channel["channels"]))


class _Decisions:
    """The margin by which the model took each decision, and whether the result takes it too."""

    def __init__(self) -> None:
        self._margins: list[Any] = []
        self._changed: list[Any] = []
        self._sums = np.zeros(6)
        self._by_class: dict[int, Any] = defaultdict(int)
        self._are_rows = True

    def add(self, scores: Any, chosen: Any) -> None:
        """`scores` are the model's, with the classes last. `chosen` are the result's classes."""
        self._are_rows &= scores.ndim <= 2
        step = chosen.size // _MOST_DECISIONS | 1
        rows, chosen = scores.reshape(-1, scores.shape[-1])[::step], np.ravel(chosen)[::step]
        if rows.min() >= 0 and np.allclose(rows.sum(1), 1, 1e-2):  # probabilities, as logits
            rows = np.log(np.maximum(rows, 1e-12))
        elif scores.ndim > 2 and rows.min() == 0 and np.mean(rows == 0) > _RECTIFIED:
            return
        second, first = np.partition(rows, -2, axis=1)[:, -2:].T
        self._margins.append(first - second)
        self._changed.append(rows[np.arange(len(rows)), chosen] < first)
        self._sums += _sums(rows.ravel(), rows.ravel(), rows.size)
        rows = rows - rows.mean(1, keepdims=True)
        sums = [np.full(rows.shape[1], float(len(rows))), rows.sum(0), (rows**2).sum(0)]
        self._by_class[rows.shape[1]] += np.array(sums)

    def clear(self) -> "tuple[int, int]":
        """Counts the clear decisions, and those of them that changed."""
        if not self._margins:
            return 0, 0
        margins, changed = np.concatenate(self._margins), np.concatenate(self._changed)
        count, total, squares = np.concatenate([*self._by_class.values()], 1)
        among_classes = math.sqrt(squares.sum() / count.sum())
        # A classifier's rows share offsets, by row and by class, which say nothing of a margin.
        # In a map, such as an image's three colours, channels may be alike and be no classes.
        spread, freedom = _spread(self._sums), (count - 1).sum()
        if self._are_rows and freedom:
            spread = math.sqrt(max((squares - total**2 / count).sum(), 0) / freedom)
        least = min(float(np.median(margins)), _ALWAYS_CLEAR * among_classes)
        is_clear = (margins >= max(least, _NEVER_CLEAR * spread)) & (margins > 0)
        return int(is_clear.sum()), int((is_clear & changed).sum())


def largest_error(found: "dict[str, Any]") -> float:
    """Gives the least `error` that a budget could have and still be met by these figures."""
    channel = found.get("worst_channel")
    return max(found["error"] or 0.0, _against_the_output(channel) if channel else 0.0)


def shortfall(found: "dict[str, Any]", budget: "dict[str, Any]") -> "str | None":
    """Says how an output's figures miss the budget, if they do."""
    error, cosine, top1 = found["error"], found["cosine"], found.get("top1")
    most_error, least_cosine, least_top1 = budget["error"], budget["cosine"], budget["top1"]
    boxes, least_boxes = found.get("boxes"), budget.get("boxes") or BOXES
    if boxes is not None and boxes < least_boxes:
        return f"a share of {boxes:.3g} of its boxes that match, where the budget is {least_boxes}"
    if error is None:
        least_top1 = least_top1 or EQUAL_INTEGERS
    elif (most_error, least_cosine) == (None, None):
        most_error, least_cosine = ERROR, COSINE  # it may have no classes, and so go unchecked
    if most_error and error is not None and error > most_error:
        return f"a relative error of {error:.3g}, where the budget is {most_error:.3g}"
    if least_cosine and cosine is not None and cosine < least_cosine:
        return f"a cosine similarity of {cosine:.6g}, where the budget is {least_cosine}"
    if most_error and largest_error(found) > most_error:
        channel = found["worst_channel"]
        return (
            f"an error of {channel['error']:.3g} of its own scale at index {channel['index']} of "
            f"axis {channel['axis']}, where the budget is "
            f"{most_error * _allowance(channel['channels']):.3g}"
        )
    if least_top1 and top1 is not None and top1 < least_top1:
        return f"a top-1 agreement of {top1:.3g}, where the budget is {least_top1}"
    is_widened = (most_error or 0) > ERROR or (least_cosine or 1) < COSINE
    clear, changed = found.get("clear_decisions", 0), found.get("clear_changed", 0)
    if not (budget["top1"] or is_widened) and changed > _CLEAR_CHANGES * clear:
        return (
            f"another top class in {changed} of the {clear} places where the model's margin is "
            "clear, which only a `top1` in the budget allows"
        )
    return None


def is_near(got: Any, wanted: Any) -> bool:
    """Whether one sample keeps to the default budget. It is too little to judge a channel by."""
    if wanted.dtype.kind != "f":
        return bool(np.sum(got == wanted) >= EQUAL_INTEGERS * wanted.size)
    plain = ~_fillers(wanted)
    a, b = got[plain].astype(np.float64), wanted[plain].astype(np.float64)
    return shortfall(_overall(_sums(a, b, b.size)), DEFAULT) is None


def same_fillers(got: Any, wanted: Any) -> bool:
    """Whether NaN, infinities and a mask's -1e9 agree. They would swamp the sums."""
    if wanted.dtype.kind != "f":
        return True
    fillers = _fillers(wanted)
    alike = np.allclose(got[fillers], wanted[fillers], _FILLER_RTOL, 0, equal_nan=True)
    return alike and bool(np.isfinite(got[~fillers]).all())


def largest_magnitude(wanted: Any) -> float:
    """The largest finite magnitude, but for a mask's -1e9, beside which any error looks small."""
    if not wanted.size:
        return 0.0
    largest = max(float(wanted.max()), -float(wanted.min()))
    if largest < _SMALLEST_MASK:  # and so not NaN
        return largest
    sizes = np.where(np.isfinite(wanted), np.abs(wanted), 0)
    largest = float(sizes.max())
    if largest >= _SMALLEST_MASK:
        masks = (sizes > 0.99 * largest) & ((wanted < 0) | (largest >= 1000 * _SMALLEST_MASK))
        rest = float(np.where(masks, 0, sizes).max())
        if 0 < rest < largest / 50:
            return rest
    return largest


def _fillers(wanted: Any) -> Any:
    return np.where(np.isfinite(wanted), np.abs(wanted), np.inf) > largest_magnitude(wanted)
