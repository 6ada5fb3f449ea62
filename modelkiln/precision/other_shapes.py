"""Finds the layers whose quantization scale suits only the samples' shapes, as after a long sum."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from modelkiln.contracts.dimensions import ShapeRange, shapes_of
from modelkiln.graph.feeds import Feed
from modelkiln.precision.layers import Reason
from modelkiln.precision.ranges import RangeMeter, merged
from modelkiln.verify.kinds import resized

_SAMPLES = 4
_MOST_GROWTH, _MOST_SHRINKING = 1.5, 16


def unsuited(
    new_meter: Callable[[], RangeMeter],
    peaks: Mapping[str, float],
    samples: Sequence[Feed],
    shapes: ShapeRange,
) -> dict[str, Reason]:
    """Gives reasons by the name of a layer's input. Samples are cut or repeated to each end."""
    found: dict[str, Reason] = {}
    few = samples[:: max(len(samples) // _SAMPLES, 1)][:_SAMPLES]
    ends = {"smallest": shapes.least, "largest": shapes.most}
    if not (shapes.dynamic and peaks):
        return found
    meter = new_meter()
    for label, end in ends.items():
        at = shapes.shapes_at(end)
        if not (others := [sample for sample in few if shapes_of(sample) != at]):
            continue
        feeds = ({name: resized(sample[name], at[name]) for name in at} for sample in others)
        moved, own = merged(map(meter.read_if_it_runs, feeds)), merged(map(meter.read, others))
        for name in moved.keys() & own.keys():
            size, scale = moved[name].largest, peaks.get(name, 0)
            says = f"At the {label} shape its input reaches {size:.3g}, and on the samples"
            if size > _MOST_GROWTH * scale:
                found[name] = Reason(
                    "overflow", f"{says} only {scale:.3g}, so it would be clipped."
                )
            elif 0 < size < own[name].largest / _MOST_SHRINKING:
                found[name] = Reason(
                    "underflow", f"{says} {scale:.3g}, so it would use few quantization levels."
                )
    return found
