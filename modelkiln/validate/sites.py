"""What the cures for a wrong engine need to know of each node of its graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from modelkiln.graph import graphs
from modelkiln.graph.cuts import reads
from modelkiln.validate.barriers import Barriers, data_of
from modelkiln.validate.layers import ROUNDINGS

_STEPS_BACK = 4
_SUMS = {"Conv", "Gemm", "MatMul", "Einsum", "Reduce", "Softmax", "Norm", "Pool", "Sum", "LSTM"}
_SUMS |= {"GRU", "RNN", "Attention"}


@dataclass(frozen=True)
class Site:
    op_type: str
    before: Sequence[str] = ()
    """The nodes that make its operands."""
    after: Sequence[str] = ()
    inside: Sequence[str] = ()
    """The nodes of its branches or its body."""
    takes_barrier: bool = True
    lowered_as: str | None = None
    """The layer that it is a part of, if that is in a lower precision."""

    @property
    def sums(self) -> bool:
        """Whether its kernel adds many values up, and so may round more than was simulated."""
        return any(word in self.op_type for word in _SUMS)


def sites_of(model: ir.Model, lowered: Mapping[str, str]) -> dict[str, Site]:
    """By name, in running order. Roundings are left out, since they move with the precision."""
    barriers, data = Barriers(model), data_of(model.graph)
    nodes = [
        node
        for node in model.graph.all_nodes()
        if node.op_type not in ROUNDINGS and not data.isdisjoint(node.outputs)
    ]
    names = {node: str(node.name) for node in nodes}

    def makers(node: ir.Node) -> Iterator[str]:
        for maker in filter(None, (value.producer() for value in reads(node) if value in data)):
            if maker in names:
                yield names[maker]
            elif maker.op_type in ROUNDINGS:
                yield from makers(maker)

    before = {name: [*makers(node)] for node, name in names.items()}
    after: dict[str, list[str]] = {name: [] for name in before}
    for name, earlier in before.items():
        for maker in earlier:
            after[maker].append(name)
    return {
        name: Site(
            node.op_type,
            before[name],
            after[name],
            [names[n] for body in graphs.subgraphs(node) for n in body.all_nodes() if n in names],
            barriers.fit_before(node),
            lowered.get(name),
        )
        for node, name in names.items()
    }


def near(sites: Mapping[str, Site], layer: str) -> list[str]:
    """The layer and the nodes that it may be fused with, the nearest first."""
    found, wave = dict.fromkeys([layer, *sites[layer].inside]), [layer]
    for _ in range(_STEPS_BACK):
        wave = [name for each in wave for name in sites[each].before if name not in found]
        found |= dict.fromkeys(wave)
    return [*(found | dict.fromkeys(sites[layer].after))]
