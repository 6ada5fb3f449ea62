"""The base of the rules for what TensorRT accepts silently, and computes otherwise than ONNX.

`verify` runs on ONNX Runtime, so it cannot see these differences. None has been observed on a GPU;
tests/classic.py emulates them. Each rule's docstring, and export/spelling.py, names its sources:

- header: include/NvInfer.h in NVIDIA/TensorRT, releases 8.6, 10.3, 10.16 and 11.1;
- plugin: plugin/ in the same repository, release 11.1;
- parser: the importers in onnx/onnx-tensorrt, release 10.1, and in part 8.2 to 8.6 and 10.2;
- seen: the layers that the parser of TensorRT-RTX 1.7 makes.

These differences are deliberately left as they are. Only `validate`, or a bundle's check on the
device, can show them:

- NonMaxSuppression, TopK and ArgMax on equal scores. The header promises no order, and a tie may
  fall either way in verification too.
- RoiAlign in float16. The plugin computes its coordinates in float16 too, so it rounds more than
  our simulation does.
- A scatter that writes one place twice. Neither TensorRT, ONNX nor torch defines which write wins.
- Mod of floats. The parser writes x - y * trunc(x / y), which rounds to the last digits of x. On
  integers it is exact.
- LogSoftmax and Softplus. The parser writes log(softmax(x)), and says that the builder fuses the
  two. The header defines softplus by a formula that overflows. The kernels are not public.
- NaN in a maximum, a sort or a cast. The header does not say what happens, and the builder may take
  0 * x as 0. Graphs from torch handle NaN explicitly in maxima and sorts.
- `noop_with_empty_axes` on a norm or a log-sum, and a vector times a batch of matrices of rank 4 or
  more. The parser misreads these forms, which we have not met in a model.
- A tensor of 2**31 elements or more inside the graph. The header of 8.6 limits an input to fewer,
  and so does the spec, but no rule looks at the other tensors.

We found no difference in NonZero, in integer division, or in the defaults of
`max_output_boxes_per_class` and `iou_threshold`. The parser clamps the first of those to 32 bits.
"""

from __future__ import annotations

from typing import ClassVar, Literal

import onnx_ir as ir

from modelkiln.contracts.spec import Spec
from modelkiln.graph.graphs import SELECTIONS
from modelkiln.repairs.rule import Context, NodeRule
from modelkiln.targets.tensorrt import flavour


def rtx_builds(spec: Spec) -> bool:
    """Whether the graph has to pass TensorRT-RTX's builder on this machine."""
    if spec.target != "tensorrt" or spec.tensorrt_release:
        return False
    return (found := flavour.imported()) is not None and found.is_rtx


class Miscomputed(NodeRule):
    """A preemptive rule, which matches only where the spec's shapes and values can meet its fault.

    A job fails if its last graph has a node that one matches.
    """

    preempts = True
    fault: ClassVar[str]
    on_rtx: ClassVar[Literal["wrong", "right", "refused"]] = "wrong"
    """What TensorRT-RTX makes of the node. Other rules answer what it refuses.

    A rule whose node it gets right serves every classic release, since we do not know which one
    fixed the parser. It serves RTX only when the job has a device bundle.
    """

    def matches(self, node: ir.Node, context: Context) -> bool:
        if node.op_type not in self.operators or node.domain:
            return False
        if not rtx_builds(context.spec):
            return self.is_refused(node, context)
        # A device builds the bundle's graph with its own, classic, TensorRT.
        is_right = self.on_rtx == "right" and "device" not in context.spec.bundles
        if is_right or self.on_rtx == "refused" or not self.is_refused(node, context):
            return False
        # RTX refuses a selection, and padding passes more easily through the node as it is.
        reads_a_count = any(map(context.sizes.follows_data, filter(None, node.inputs)))
        return not (reads_a_count and context.once(_has_a_selection))


def _has_a_selection(context: Context) -> bool:
    return any(node.op_type in SELECTIONS for node in context.model.graph.all_nodes())
