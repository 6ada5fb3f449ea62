"""Says why lifting stopped, in the user's terms."""

from __future__ import annotations

import re

from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal, gist
from modelkiln.tensors.errors import Draws, LiftError, NoRule, Raised
from modelkiln.verify.repeatable import random_output

_MOVE_OUT = "Make the model return this step's inputs, and do the step in the calling program."
_BY_OPERATOR = {
    "svd": "torch.linalg.svdvals, pinv and matrix_rank convert. The singular vectors do not, since "
    "their signs are the solver's own choice.",
    "eig": "torch.linalg.eigvalsh converts. For the largest eigenvalue of any matrix, or its "
    "vector, power iteration will do in ONNX, though TensorRT-RTX takes minutes to build it:\n"
    "    for _ in range(50):\n"
    "        v = F.normalize(a @ v, dim=0)",
    "lstsq": "For least squares with few columns, solve the normal equations:\n"
    "    x = torch.linalg.solve(a.mT @ a, a.mT @ b)",
    "as_strided": "Use unfold, slices or an index tensor, which do not depend on strides.",
    "embedding_renorm": "Normalise the table once before saving, and remove `max_norm`.",
}
_BY_REASON = {
    "integers": "Convert to floats before this step, with .float(), and back after it.",
    "shares on some inputs": "Clone the tensor before writing to it, or compute a new one instead "
    "of writing in place: `x = x + 1`, not `x += 1`. For an item of a list, assign the whole item.",
    "observer is on": "Call model.apply(torch.ao.quantization.disable_observer) before saving.",
    "running statistics": "Call model.eval() before scripting or tracing.",
    "axes on one path|from one iteration": "Give the value the same number of axes and the same "
    "type on every path and in every iteration, as with reshape or .to(dtype).",
    "list": "Keep the items in one tensor of the largest size that they can need, and count how "
    "many are valid.",
    "known in advance": "This value decides the graph's structure, so it cannot come from the "
    "data. Use a constant, or pick with tensor operations such as torch.where or an index.",
}
_NARROW = "If it depends on a dynamic size, narrow the range or convert once for each shape."


def _hints(table: dict[str, str], text: object) -> list[str]:
    return [hint for pattern, hint in table.items() if re.search(pattern, str(text))][:1]


def refusal_for(error: LiftError) -> Refusal:
    site = error.site
    operator, location = (site.operator, site.location()) if site else (None, None)
    if isinstance(error, Draws):
        return random_output((str(operator), location))
    if isinstance(error, NoRule):
        return Refusal(
            Code.UNSUPPORTED_OPERATOR,
            f"{operator} cannot be converted: {gist(error)}.",
            *(_hints(_BY_OPERATOR, operator) or _hints(_BY_REASON, error)),
            _MOVE_OUT,
            op=operator,
            location=location,
            detail=error.__cause__,
        )
    reason = f"every path through it raises ({gist(error)})" if isinstance(error, Raised) else error
    return Refusal(
        Code.NOT_LIFTABLE,
        f"The model has no faithful ONNX graph: {reason}.",
        *_hints(_BY_REASON, error)
        or ["Make the ranks, types and number of its tensors the same for every input."],
        _NARROW,
        op=operator,
        location=location,
    )
