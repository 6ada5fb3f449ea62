"""Lowers an exported program for XNNPACK. Importing this imports ExecuTorch, which is slow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from executorch.backends.xnnpack.partition import config
from executorch.backends.xnnpack.partition.graphs import bilinear_2d, sdpa
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.serialization import xnnpack_graph_serialize
from executorch.exir import (
    EdgeCompileConfig,
    ExecutorchBackendConfig,
    pass_base,
    tensor,
    to_edge_transform_and_lower,
)
from executorch.exir.emit import _emitter
from executorch.exir.emit._emitter import _Emitter
from executorch.exir.passes import replace_view_copy_with_view_pass
from executorch.runtime import Runtime
from torch import SymInt, Tensor, fx
from torch._higher_order_ops.scan import scan_op
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from modelkiln.targets.executorch.emitter import emit_branch, emit_loop
from modelkiln.targets.executorch.flatbuffer import compile_json
from modelkiln.targets.executorch.hoisting import hoist_constants
from modelkiln.targets.executorch.translation.undelegated import WITHHELD

__all__ = ["SHARES", "Runtime", "Share", "lowered"]

_MOST_AXES = 6
"""XNNPACK is offered tensors of more, and then does not load."""


@dataclass(frozen=True)
class Share:
    """What XNNPACK is offered."""

    name: str
    kinds: list[Any]


SHARES = (
    Share("every step that it accepts", config.ALL_PARTITIONER_CONFIGS),
    Share(
        "only convolutions and products of matrices",
        [config.ConvolutionConfig, config.BatchNormConfig, config.LinearConfig, config.BMMConfig],
    ),
    Share("nothing", []),
)
"""In the order in which they are tried: it takes some graphs that it then computes wrongly."""


def lowered(program: ExportedProgram, share: Share) -> Any:
    """An ExecutorchProgramManager."""
    hoist_constants(program)
    # A view of an operand of a branch or a loop would be given the wrong memory.
    is_flat = not any(program.graph_module.children())
    with _adapted():
        return to_edge_transform_and_lower(
            program,
            partitioner=[_Partitioner(share.kinds)] if share.kinds else None,
            # Its table of types is narrower than the kernels are, and the file is run anyway.
            compile_config=EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True),
        ).to_executorch(ExecutorchBackendConfig(remove_view_copy=is_flat))


class _Partitioner(XnnpackPartitioner):  # type: ignore[misc]
    """Leaves out what XNNPACK would be given and then fail on, or get wrong."""

    def ops_to_not_decompose(self, program: ExportedProgram) -> Any:
        operators, is_taken = super().ops_to_not_decompose(program)
        return (
            operators,
            lambda node: node.graph is program.graph and _fits(node) and is_taken(node),
        )

    def get_matched_nodes_from_configs(self, program: ExportedProgram) -> list[list[fx.Node]]:
        found = super().get_matched_nodes_from_configs(program)
        return [match for match in found if all(map(_fits, match))]


def _fits(node: fx.Node) -> bool:
    if node.meta.get("custom", {}).get(WITHHELD):
        return False
    sizes = getattr(node.meta.get("val"), "shape", ())
    if "unsqueeze" in str(node.target) and sum(not isinstance(size, int) for size in sizes) > 1:
        return False  # it becomes a reshape, which can have only one dynamic size
    values = (each.meta.get("val") for each in (node, *node.all_input_nodes))
    return all(getattr(value, "ndim", 0) <= _MOST_AXES for value in values)


def _row_major(strides: Sequence[Any]) -> tuple[int, ...]:
    return tuple(range(len(strides)))


_FAKE_SCAN = scan_op.python_key_table[FakeTensorMode]


def _fake_loop(mode: Any, *arguments: Any, **options: Any) -> Any:
    """A size read from the data within an iteration does not outlive it, as torch expects."""
    with mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else nullcontext():
        return _FAKE_SCAN(mode, *arguments, **options)


_RETRACE = pass_base.ExportPass.call_submodule


def _retraced(tracer: Any, graph: fx.GraphModule, inputs: Any) -> Any:
    given = (node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder"))
    if any(has_free_unbacked_symbols(x) for x in given if isinstance(x, Tensor | SymInt)):
        return pass_base._ExportPassBase.call_submodule(tracer, graph, inputs)
    return _RETRACE(tracer, graph, inputs)


@contextmanager
def _adapted() -> Iterator[None]:
    with (
        patch.object(xnnpack_graph_serialize, "_flatc_compile", compile_json),
        patch.object(_Emitter, "_emit_scan", emit_loop),
        patch.object(_Emitter, "_emit_cond", emit_branch),
        # torch gives some results, such as that of nonzero, a layout that the kernels do not take.
        patch.object(tensor, "dim_order_from_stride", _row_major),
        patch.object(_emitter, "dim_order_from_stride", _row_major),
        patch.object(replace_view_copy_with_view_pass, "dim_order_from_stride", _row_major),
        # Each pass renames a size that comes from the data, and these object if a branch takes one.
        patch.object(pass_base.ExportPass, "call_submodule", _retraced),
        patch.object(pass_base._ExportPassBase, "_validate_symbolic_input_snapshots"),
        patch.dict(scan_op.python_key_table, {FakeTensorMode: _fake_loop}),
        # Each job would spend seconds on tracing these two patterns, which no rule writes.
        patch.object(bilinear_2d, "get_graphs_dict", dict),
        patch.object(sdpa, "get_graphs", list),
    ):
        yield
