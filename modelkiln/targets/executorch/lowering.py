"""Lowers an exported program for XNNPACK. Importing this imports ExecuTorch, which is slow."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from executorch.backends.xnnpack.partition import config
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.serialization import xnnpack_graph_serialize
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.emit._emitter import _Emitter
from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass
from executorch.exir.tensor import TensorSpec, contiguous_stride_from_shape
from executorch.runtime import Runtime
from torch import fx
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from modelkiln.targets.executorch.emitting import emit_branch, emit_loop
from modelkiln.targets.executorch.flatbuffer import compile_json
from modelkiln.targets.executorch.hoisting import hoist_constants

__all__ = ["SHARES", "Runtime", "Share", "lowered"]


@dataclass(frozen=True)
class Share:
    """What XNNPACK is offered."""

    name: str
    kinds: list[Any]


SHARES = (
    Share("all that it takes", config.ALL_PARTITIONER_CONFIGS),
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
            partitioner=[XnnpackPartitioner(share.kinds)] if share.kinds else None,
            # Its table of types is narrower than the kernels are, and the file is run anyway.
            compile_config=EdgeCompileConfig(_check_ir_validity=False, _skip_dim_order=True),
        ).to_executorch(
            ExecutorchBackendConfig(sym_shape_eval_pass=_RowMajor(), remove_view_copy=is_flat)
        )


class _RowMajor(ConstraintBasedSymShapeEvalPass):  # type: ignore[misc]
    """torch gives some results, such as that of nonzero, a layout that the kernels do not take."""

    def call(self, graph_module: fx.GraphModule) -> Any:
        result = super().call(graph_module)
        for module in graph_module.modules():
            for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
                for spec in tree_leaves(node.meta.get("spec")):
                    if isinstance(spec, TensorSpec):
                        spec.stride = contiguous_stride_from_shape(spec.shape)
                        spec.dim_order = tuple(range(len(spec.shape)))
        return result


@contextmanager
def _adapted() -> Iterator[None]:
    with (
        patch.object(xnnpack_graph_serialize, "_flatc_compile", compile_json),
        patch.object(_Emitter, "_emit_scan", emit_loop),
        patch.object(_Emitter, "_emit_cond", emit_branch),
    ):
        yield
