"""Shared repairs that come last here, since ExecuTorch has loops and sizes from the data."""

from modelkiln.repairs.padding import rules as padding
from modelkiln.repairs.structure import unrolled_loop


class HiddenCounts(padding.HiddenCounts):
    order = 2000


class UnrolledLoop(unrolled_loop.UnrolledLoop):
    order = 2010
    is_loose = False


class PaddedOutputs(padding.PaddedOutputs):
    order = 2020
