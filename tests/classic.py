"""Runs a graph as classic TensorRT would, by what its header, parser and plugins say.

It is ONNX's reference evaluator, with the differences that export/spelling.py and the subclasses of
`Miscomputed` describe. Where the header says "undefined", it takes the stated result of an index
that is out of bounds.
"""

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_conv_transpose, op_loop, op_max_pool, op_resize, op_roi_align

TOP_K_BOX_LIMIT = 5000


def run(model, feed):
    """Takes a graph or its file."""
    model = model.clone() if isinstance(model, ir.Model) else ir.load(model)
    for node in model.graph.all_nodes():
        for name, value in _as_the_parser_reads(node).items():
            node.attributes[name] = ir.convenience.convert_attribute(name, value)
    proto = ir.to_proto(model)
    for tensor in proto.graph.initializer:
        if tensor.data_type == onnx.TensorProto.DOUBLE:
            narrow = onnx.numpy_helper.to_array(tensor).astype("f")
            tensor.CopyFrom(onnx.numpy_helper.from_array(narrow, tensor.name))
    with np.errstate(all="ignore"):
        evaluator = ReferenceEvaluator(proto, new_ops=LAYERS)
        return evaluator.run(None, {name: np.asarray(value) for name, value in feed.items()})


def _as_the_parser_reads(node):
    given = {name: attribute.value for name, attribute in node.attributes.items()}
    match node.op_type:
        case "Trilu":
            return {"upper": given.get("upper", 0)}
        case "RoiAlign":
            return {"sampling_ratio": given.get("sampling_ratio", 1)}
        case "Selu":
            return {"alpha": given.get("alpha", 1.6732), "gamma": given.get("gamma", 1.0507)}
        case "GridSample" if given.get("mode") in ("linear", "cubic"):
            return {"mode": "nearest"}
        case "DeformConv":  # the plugin takes each pair as width and height
            return {n: given[n][::-1] for n in ("strides", "pads", "dilations") if n in given}
        case "Cast" if given["to"] == ir.DataType.DOUBLE:
            return {"to": int(ir.DataType.FLOAT)}
    return {}


class NonMaxSuppression(OpRun):
    def _run(self, boxes, scores, most=None, overlap=None, least=None, center_point_box=0):
        most, overlap, least = (0 if x is None else x.item() for x in (most, overlap, least))
        assert not center_point_box
        rows = []
        for image, (corners, by_class) in enumerate(zip(boxes, scores, strict=True)):
            low, high = (f(corners[:, :2], corners[:, 2:]) for f in (np.minimum, np.maximum))
            areas, kept = (high - low).prod(1), [[] for _ in by_class]
            flat = by_class.T.ravel()
            best = np.argsort(-flat, kind="stable")
            for place in best[flat[best] > least][:TOP_K_BOX_LIMIT]:
                box, label = divmod(place, len(by_class))
                others = kept[label]
                sides = np.minimum(high[others], high[box]) - np.maximum(low[others], low[box])
                shared = sides.clip(0).prod(1)
                beaten = (shared / (areas[others] + areas[box] - shared) > overlap).any()
                if len(others) < most and not beaten:
                    others.append(box)
                    rows.append((image, label, box))
        return (np.array(rows, np.int64).reshape(-1, 3),)


class Gather(OpRun):
    """Takes every axis to be dynamic."""

    def _run(self, x, index, axis=0):
        zeros = np.zeros_like(
            x, shape=[1 if a == axis % x.ndim else n for a, n in enumerate(x.shape)]
        )
        return (np.asarray(np.take(np.concatenate([x, zeros], axis), index.clip(-1), axis)),)


class GatherND(OpRun):
    def _run(self, x, index, batch_dims=0):
        found = x[tuple(np.moveaxis(index, -1, 0))]
        found[(index < 0).any(-1)] = 0
        return (found,)


class ScatterElements(OpRun):
    def _run(self, x, index, updates, axis=0, reduction="none"):
        result, axis = x.copy(), axis % x.ndim
        inner = int(np.prod(updates.shape[axis + 1 :]))
        for number, place in enumerate(np.ndindex(index.shape)):
            if reduction == "add":  # the plugin takes its strides from the updates
                outer = number // (inner * updates.shape[axis])
                at = (outer * x.shape[axis] + index[place]) * inner + number % inner
                result.reshape(-1)[max(at, 0)] += updates[place] * (at >= 0)
            elif index[place] >= 0:
                assert reduction == "none"
                result[(*place[:axis], index[place], *place[axis + 1 :])] = updates[place]
        return (result,)


class ScatterND(OpRun):
    def _run(self, x, index, updates, reduction="none"):
        result, is_inside = x.copy(), (index >= 0).all(-1)
        result[tuple(index[is_inside].T)] = updates[is_inside]
        return (result,)


class OneHot(OpRun):
    def _run(self, index, depth, values, axis=-1):
        return (values[(index[..., None] == np.arange(depth)).astype(int)],)


class Trilu(OpRun):
    def _run(self, x, k=None, upper=None):
        kept = (np.triu if upper else np.tril)(np.ones(x.shape, bool), 0 if k is None else k.item())
        return (np.where(kept, x, x * 0),)


class CumSum(OpRun):
    def _run(self, x, axis, exclusive=0, reverse=0):
        assert (exclusive, reverse) == (0, 0)
        return (np.take(x, [0], axis.item()) * 0 + np.cumsum(x, axis.item(), x.dtype),)


class ReduceLogSumExp(OpRun):
    def _run(self, x, axes, keepdims=1, noop_with_empty_axes=0):
        return (np.log(np.exp(x).sum(tuple(axes), keepdims=bool(keepdims))),)


class Mean(OpRun):
    def _run(self, *xs):
        factor = np.array([1 / len(xs)], "f").view(xs[0].dtype)[0]  # a float32, whatever the type
        return (sum(xs) * factor,)


class RoiAlign(op_roi_align.RoiAlign):
    def _run(self, x, boxes, images, **attributes):
        [result] = super()._run(x, boxes, images, **attributes)
        is_aligned = attributes["coordinate_transformation_mode"] == "half_pixel"
        if is_aligned and not attributes["sampling_ratio"]:  # it divides by the count of samples
            result[(boxes[:, :2] == boxes[:, 2:]).any(1)] = np.nan
        return (result,)


class Resize(op_resize.Resize):
    def _run(self, x, roi, scales=None, sizes=None, **attributes):
        if sizes is None:
            sizes = np.floor(x.shape * scales).astype(np.int64)
        return super()._run(x, roi, None, sizes, **attributes)


class MaxPool(op_max_pool.MaxPool):
    def _run(self, x, **attributes):
        pads = np.reshape(attributes["pads"] or [0] * 2 * (x.ndim - 2), (2, -1))
        if attributes["ceil_mode"]:
            pads[1] += np.array(attributes["strides"]) - 1
        x = np.pad(x, [(0, 0), (0, 0), *pads.T], constant_values=-np.inf)
        return super()._run(x, **attributes | {"pads": None, "ceil_mode": 0})


class ConvTranspose(op_conv_transpose.ConvTranspose):
    """For one spatial axis, with no `pads`."""

    def _run(self, x, weight, bias=None, **attributes):
        plain = attributes | {"output_shape": None, "output_padding": None}
        [whole] = super()._run(x, weight, bias, **plain)
        if wanted := attributes["output_shape"]:
            start = (whole.shape[2] - wanted[0]) // 2
            return (whole[..., start : start + wanted[0]],)
        return (np.pad(whole, [(0, 0), (0, 0), (0, attributes["output_padding"][0])]),)


class Loop(op_loop.Loop):
    def _run(self, limit, *state, **options):
        results, carried = super()._run(limit, *state, **options), len(state) - 1
        stacks = [np.resize(x, (limit.item(), *x.shape[1:])) for x in results[carried:]]
        return (*results[:carried], *stacks)


LAYERS = [NonMaxSuppression, Gather, GatherND, ScatterElements, ScatterND, OneHot, Trilu, CumSum]
LAYERS += [ReduceLogSumExp, Mean, RoiAlign, Resize, MaxPool, ConvTranspose, Loop]
