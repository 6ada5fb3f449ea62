"""int8 and fp8, as Q/DQ nodes in the form that TensorRT takes.

That is symmetric, with a scale for each output channel of a weight and one for a computed tensor.

Each bias is corrected for the mean error of its rounded weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.precision import Calibration
from modelkiln.fusion.attention import LAYER, PART
from modelkiln.fusion.patterns import beside, only_reader
from modelkiln.graph import graphs, inference
from modelkiln.graph.call import NodeCall
from modelkiln.graph.feeds import Array, Feed
from modelkiln.precision import other_shapes, placement
from modelkiln.precision.activations import Activations, Channels
from modelkiln.precision.formats import Format
from modelkiln.precision.layers import Reason, Step
from modelkiln.precision.placement import Site
from modelkiln.precision.ranges import RangeMeter, measure


class Quantizing:
    def __init__(
        self,
        model: ir.Model,
        sites: Sequence[Site],
        form: Format,
        around: Callable[[], ir.Model],
        shapes: ShapeRange,
        feeds: Sequence[Feed],
        held_out: Iterable[Feed],
        folder: Path,
    ) -> None:
        """`around` gives a copy of the model, with its layers in the precision for all the rest."""
        self._model, self._form, self._around = model, form, around
        self.calibration: Calibration = "maximum"
        self.steps = [site.step for site in sites]
        self.unsafe = {site.step: Reason("speed", site.slower) for site in sites if site.slower}
        sites = [site for site in sites if not site.slower]
        tensors: dict[ir.Value, Channels | None] = {v: None for s in sites for v in s.tensors}
        tensors |= {site.tensors[0]: _channels(site) for site in sites if _channels(site)}
        self._channels = tensors
        self.seen = Activations(model, tensors, feeds, folder)
        self.unsafe |= _ruled_out(model, sites, self.seen, shapes, feeds, held_out, folder)
        self._sites = [site for site in sites if site.step not in self.unsafe]
        self._weights: dict[object, tuple[Array, Array, Array | None]] = {}
        self._thresholds = cache(self._thresholds_by)

    def lowered(self, kept: Collection[Step]) -> ir.Model:
        """With no layer left to quantize, this is the float32 graph."""
        if not (sites := [site for site in self._sites if site.step not in kept]):
            return self._model.clone()
        copy = self._around()
        nodes = {node.name: node for node in copy.graph.all_nodes()}
        inserter, thresholds = _Inserter(copy.graph, self._form), self._thresholds(self.calibration)
        for site in sites:
            for (node, index), value in zip(site.operands, site.tensors, strict=True):
                inserter.quantize(nodes[node.name], index, thresholds[value])
            if site.weight is not None:
                self._store_weight(site, nodes, inserter)
        passes.RemoveUnusedNodesPass()(copy)
        graphs.name_uniquely(copy)
        return copy

    def _thresholds_by(self, method: Calibration) -> dict[ir.Value, float]:
        found: dict[ir.Value, float] = {}
        for group in placement.sharing_a_scale({v: None for s in self._sites for v in s.tensors}):
            histograms = (self.seen.histograms[str(value.name)] for value in group)
            found |= dict.fromkeys(group, max(h.threshold(method, self._form) for h in histograms))
        # An attention's weights reach 1 where it has few keys, whatever they were on the samples.
        return found | {s.tensors[2]: 1.0 for s in self._sites if s.has_dynamic_keys}

    def _store_weight(
        self, site: Site, nodes: Mapping[str | None, ir.Node], inserter: _Inserter
    ) -> None:
        [layer] = site.step.nodes
        dtype = NodeCall(node := nodes[layer.name]).input(0).dtype
        assert dtype is not None
        if (key := (site.step, dtype)) not in self._weights:
            self._weights[key] = self._rounded(site, dtype)
        stored, scales, drift = self._weights[key]
        shared = (NodeCall(layer).input(1), site.axis, dtype)
        inserter.dequantize(node, stored, scales, site.axis, shared)
        count = len(scales) if layer.op_type != "ConvTranspose" else None
        if bias := _bias_of(layer, count, site.rank):
            holder, values = nodes[bias[0].name], bias[1] - (0 if drift is None else drift)
            inserter.set_bias(node, holder, values, site.rank)

    def _rounded(self, site: Site, dtype: ir.DataType) -> tuple[Array, Array, Array | None]:
        """Gives the weight, its scales, and how far rounding moves each channel's mean result."""
        weight, form = site.weight, self._form
        assert weight is not None
        others = tuple(axis for axis in range(weight.ndim) if axis != site.axis)
        scales = form.scales(np.abs(weight).max(others, keepdims=True), dtype)
        stored = form.stored(weight / scales.astype(np.float32))
        means = self.seen.means(str(site.tensors[0].name)) if _channels(site) else None
        if means is None or self._channels[site.tensors[0]] != _channels(site):
            return stored, scales.reshape(-1), None
        error = np.moveaxis(stored.astype(np.float32) * scales - weight, site.axis, 0)
        error = error.reshape(*error.shape[:2], -1).sum(2)
        by_group = means.reshape(-1, error.shape[1])
        drift = (error.reshape(len(by_group), -1, error.shape[1]) @ by_group[..., None]).reshape(-1)
        return stored, scales.reshape(-1), drift


def _channels(site: Site) -> Channels | None:
    """Gives those of the input, if their means tell how rounding the weight moves the result."""
    layer = site.step.nodes[0]
    is_plain = (
        not layer.attributes.get_int("transA") and layer.attributes.get_float("alpha", 1) == 1
    )
    if site.weight is None or not is_plain or layer.op_type == "ConvTranspose":
        return None
    return -1 if site.weight.ndim == 2 else site.weight.ndim


def _bias_of(layer: ir.Node, count: int | None, rank: int) -> tuple[ir.Node, Array] | None:
    """Gives the node that adds a layer's bias, which may be the layer itself, and its values."""
    call, holder = NodeCall(layer), layer
    if layer.op_type == "MatMul":
        if (total := only_reader(layer.outputs[0], "Add")) is None:
            return None
        holder, values = total.node, inference.constant(beside(total, layer.outputs[0]))
    elif call.has(2):
        values = inference.constant(call.input(2))
        values = None if values is None else values * call.attribute("beta", 1.0)
    else:
        values = np.zeros(count, np.float32) if count else None
    if values is None or values.shape[-1:] != (values.size,) or values.ndim > max(rank, 1):
        return None
    return (holder, values.reshape(-1)) if count in (None, values.size) else None


def _ruled_out(
    model: ir.Model,
    sites: Sequence[Site],
    seen: Activations,
    shapes: ShapeRange,
    feeds: Sequence[Feed],
    held_out: Iterable[Feed],
    folder: Path,
) -> dict[Step, Reason]:
    """Finds the layers for which the samples give no scale that can be trusted."""
    peaks = {str(v.name): seen.peak(str(v.name)) for site in sites for v in site.tensors}
    unsuited = other_shapes.unsuited(
        partial(RangeMeter, model, folder, peaks), peaks, feeds, shapes
    )
    lasts = {site.step: site.step.nodes[-1].outputs[0] for site in sites}
    nested = {str(value.name) for value in lasts.values() if value.graph is not model.graph}
    judged = measure(RangeMeter(model, folder, nested), held_out) if nested else {}
    found = {}
    for site in sites:
        names = [str(value.name) for value in site.tensors]
        weighted = names if site.weight is not None else []  # attention only averages its values
        if lasts[site.step].name in nested - judged.keys():
            why = "No held-out sample reaches it, so its error cannot be judged."
            found[site.step] = Reason("untested", why)
        elif reason := next(filter(None, map(unsuited.get, weighted)), None):
            found[site.step] = reason
        elif not all(math.isfinite(peaks[name]) for name in names):
            found[site.step] = Reason("overflow", "Its input is not finite on some samples.")
        elif not all(peaks[name] for name in names):
            why = "No calibration sample gives it an input other than zero."
            found[site.step] = Reason("untested", why)
    return found


@dataclass
class _Inserter:
    """Layers that read one tensor, or one weight, share its nodes."""

    top: ir.Graph
    form: Format
    made: dict[object, ir.Value] = field(default_factory=dict)

    def quantize(self, node: ir.Node, index: int, threshold: float) -> None:
        value = NodeCall(node).input(index)
        assert value.dtype is not None
        if (key := (value, node.graph)) not in self.made:
            settings = self._settings(
                f"{node.name}/{index}", self.form.scales(threshold, value.dtype)
            )
            steps = self._before(
                node, f"Q{index}", "QuantizeLinear", [value, *settings], self.form.dtype
            )
            self.made[key] = self._before(
                node, f"DQ{index}", "DequantizeLinear", [steps, *settings], value.dtype
            )
        node.replace_input_with(index, self.made[key])

    def dequantize(
        self, node: ir.Node, stored: Array, scales: Array, axis: int, shared: object
    ) -> None:
        if shared not in self.made:
            self.made[shared] = self._constant(f"{node.name}/weight", stored)
        inputs = [self.made[shared], *self._settings(f"{node.name}/weight", scales)]
        dtype = ir.DataType.from_numpy(scales.dtype)
        node.replace_input_with(
            1, self._before(node, "DQ1", "DequantizeLinear", inputs, dtype, axis=axis)
        )

    def set_bias(self, layer: ir.Node, holder: ir.Node, values: Array, rank: int) -> None:
        """Adds the bias in a node of its own, which TensorRT fuses into the layer's kernel.

        ONNX Runtime would quantize a bias that it can see as the layer's. With float16 scales that
        overflows, and its results are then quietly wrong.
        """
        result = holder.outputs[0]
        assert result.dtype is not None
        if layer.op_type.startswith("Conv"):
            values = values.reshape(1, -1, *[1] * (rank - 2))
        elif rank:
            values = values.reshape(*[1] * (rank - 1), -1)
        bias = self._constant(f"{layer.name}/bias", values.astype(result.dtype.numpy()))
        if holder is not layer:
            is_first = layer.outputs[0] in graphs.reaching(holder.inputs[:1])
            holder.replace_input_with(int(is_first), bias)
            layer.op_type = "Gemm" if rank == 2 else layer.op_type
            return
        layer.resize_inputs(2)
        total = ir.Value(name=result.name, type=result.type, shape=result.shape)
        result.name = f"{result.name}/unbiased"
        result.replace_all_uses_with(total, replace_graph_outputs=True)
        notes, name = dict(layer.metadata_props), f"{layer.name}/bias"
        layer.append(
            ir.node("Add", [result, bias], outputs=[total], name=name, metadata_props=notes)
        )

    def _settings(self, name: str, scales: Array) -> list[ir.Value]:
        zeros = np.zeros(scales.shape, self.form.dtype.numpy())
        return [self._constant(f"{name}/scale", scales), self._constant(f"{name}/zero", zeros)]

    def _constant(self, name: str, array: Array) -> ir.Value:
        return graphs.new_weight(self.top, name, array)

    def _before(
        self,
        node: ir.Node,
        name: str,
        op: str,
        inputs: list[ir.Value],
        dtype: ir.DataType,
        **attributes: int,
    ) -> ir.Value:
        notes = {k: v for k, v in node.metadata_props.items() if k not in (LAYER, PART)}
        made = ir.val(f"{node.name}/{name}:0", dtype, inputs[0].shape)
        name = f"{node.name}/{name}"
        node.prepend(
            ir.node(op, inputs, attributes, outputs=[made], name=name, metadata_props=notes)
        )
        return made
