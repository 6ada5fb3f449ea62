"""Keeps an input that we made up from running a model for ever, or out of memory."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

from modelkiln.contracts.refusal import Refusal
from modelkiln.graph.feeds import Feed
from modelkiln.sources.base import Results, Source
from modelkiln.sources.operator_watch import Watcher, is_plain, tensors_in
from modelkiln.verify import unset_memory

_COST_OF_A_CALL = 200
_TIMES_THE_USUAL = 16
_FREE_WORK, _FREE_ITERATIONS = 2e6, 2000
_BEFORE_ANY_RUN = 1e9
_MOST_ITERATIONS = 10**7
_MAKES_A_SIZE = re.compile(
    r"::(new_)?(zeros|ones|full|empty|arange|linspace|eye|repeat|constant_pad_nd)$|upsample"
)


class TooMuchWork(Exception):
    def __init__(self) -> None:
        super().__init__("these values make the model do far more work than others do")


class Work(Watcher):
    """Counts the elements that operators make, and stops at `most`."""

    def __init__(self, most: float) -> None:
        super().__init__()
        self.done, self._most = 0, most

    def call(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._most < math.inf and self.done + _foreseen(name, func, args, kwargs) > self._most:
            raise TooMuchWork
        result = func(*args, **kwargs)
        self.done += _COST_OF_A_CALL + sum(tensor.numel() for tensor in tensors_in(result))
        return result


def _foreseen(name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """The size of a result that values may have made too large to try."""
    if name in ("aten::repeat_interleave", "aten::bincount") and args[0].numel():
        return int(args[0].sum() if name.endswith("leave") else args[0].max())
    if _MAKES_A_SIZE.search(name):
        args = pytree.tree_map(lambda x: x.to("meta") if is_plain(x) else x, args)
        takes_device = any(argument.name == "device" for argument in func._schema.arguments)
        with suppress(Exception):  # the real call says what is wrong
            place = {"device": torch.device("meta")} if takes_device else {}
            return int(func(*args, **kwargs | place).numel())
    return 0


class Leash:
    """Runs a model, and limits what other inputs may cost by what the plain ones did."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._run: Callable[[Feed], Results] = source.run
        if not unset_memory.OPERATORS.isdisjoint(source.operators):
            self._run = partial(unset_memory.checked, source.run)
        self.is_needed = source.values_decide_work()
        self.last_work = self._work = self._iterations = 0

    def run(self, feed: Feed) -> Results:
        """With no limit: for samples and noise."""
        if not self.is_needed:
            return self._run(feed)
        self._iterations = max(self._iterations, self._source.iterations(feed, _MOST_ITERATIONS))
        results = self._counted(feed, math.inf)
        self._work = max(self._work, self.last_work)
        return results

    def run_limited(self, feed: Feed) -> Results:
        """Raises TooMuchWork, or what the model makes of it."""
        if not self.is_needed:
            return self._run(feed)
        most = _TIMES_THE_USUAL * self._work + _FREE_WORK if self._work else _BEFORE_ANY_RUN
        with Work(most):
            self._source.iterations(feed, _TIMES_THE_USUAL * self._iterations + _FREE_ITERATIONS)
        return self._counted(feed, most)

    def attempt(self, feed: Feed, *, is_guess: bool) -> Results | None:
        """Gives None if the model rejects the input. Only a guess is run with a limit."""
        try:
            return (self.run_limited if is_guess else self.run)(feed)
        except Refusal:
            raise
        except Exception:
            return None

    def _counted(self, feed: Feed, most: float) -> Results:
        with (work := Work(most)):
            results = self._run(feed)
        self.last_work = work.done + sum(array.size for array in results.values())
        return results
