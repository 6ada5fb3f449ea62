"""Test inputs at the sizes where what torch assumed while tracing is false.

torch settles each question about a size by the example's answer. Nearly all are about layout,
which the runtime works out for itself, but the file would be wrong where one of the others fails.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from modelkiln.contracts.dimensions import Dimension
from modelkiln.runners.onnx_runtime import OnnxRuntimeRunner
from modelkiln.targets.base import BuildOrder
from modelkiln.targets.executorch.translation.ranges import exceptions
from modelkiln.verify import trials
from modelkiln.verify.checker import Checker
from modelkiln.verify.onnx_reference import standing_in
from modelkiln.verify.references import Reference

_TRIES = 40
"""For each assumption. A model may take few of the sizes in its range."""


def with_exceptions(
    checker: Checker, order: BuildOrder, guards: list[Any], dynamic: Mapping[Any, Dimension]
) -> Checker:
    """The verified ONNX file gives the results that are wanted there."""
    found = list(_references(checker, order, guards, dynamic)) if guards else []
    return standing_in(replace(checker, references=[*checker.references, *found]), order.onnx)


def _references(
    checker: Checker, order: BuildOrder, guards: list[Any], dynamic: Mapping[Any, Dimension]
) -> Iterator[Reference]:
    runner, rng = OnnxRuntimeRunner(order.onnx), np.random.default_rng(0)
    runs = {str(reference.shapes): True for reference in checker.references}
    for guard in dict.fromkeys(guards):
        if not guard.free_symbols <= dynamic.keys():
            continue
        for sizes in itertools.islice(exceptions(guard, dynamic), _TRIES):
            if (key := str(order.shapes.shapes_at(sizes))) not in runs:
                feed = trials.draw(order.shapes, trials.Trial("", sizes), rng, order.samples)
                try:
                    results = checker.padding.trimmed(runner.run(feed))
                except Exception:
                    runs[key] = False
                else:
                    runs[key] = True
                    wanted = zip(checker.references[0].results, checker.outputs, strict=True)
                    label = "a size that tracing did not allow for"
                    yield Reference(label, feed, {path: results[name] for path, name in wanted})
            if runs[key]:
                break
