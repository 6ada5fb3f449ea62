"""Makes a model run as a plain load of it does, in eval mode on the CPU, and says what changed."""

from __future__ import annotations

from typing import Any

import torch

from modelkiln.contracts import frames
from modelkiln.contracts.codes import Caution
from modelkiln.contracts.refusal import caution
from modelkiln.contracts.report import Finding
from modelkiln.sources.script_program import ScriptProgram, Site, argument_for, schema_of

MOVED_TO_CPU = caution(
    Caution.MOVED_TO_CPU,
    "The model was saved on a GPU. Its weights, and the devices that its code names, were moved "
    "to the CPU to compute the reference outputs.",
)
MENDED = caution(
    Caution.MOBILE_MENDED,
    "The file went through optimize_for_mobile, and today's torch cannot load it. Its prepacked "
    "operators were rewritten as plain ones, and the reference outputs come from that.",
)
_STOCK_LAYERS = "torch.nn.modules."
_DROPOUT_OFF = {"train": False, "dropout_p": 0.0}
_ARITHMETIC = ("aten::add", "aten::sub", "aten::mul", "aten::div")


def settle_script(program: ScriptProgram) -> list[Finding]:
    modules = dict(program.module.named_modules())
    training = {path for path, module in modules.items() if getattr(module, "training", False)}
    program.module.eval()
    _unwrap_scalar_operands(program)
    for site in program.sites:
        reads_device = site.node.kind() == "prim::GetAttr" and site.attribute is not None
        if reads_device and site.node.output().type().kind() == "DeviceObjType":
            owner, _, name = str(site.attribute).rpartition(".")
            if owner in modules:
                modules[owner]._c.setattr(name, torch.device("cpu"))
    if not training:
        return []
    summary = "The model was saved in training mode, and was switched to eval mode."
    if count := _switch_off_traced_dropout(program, training):
        summary += (
            f" Its trace had recorded {count} dropout operators as active; they were switched off."
            " Any other code of yours that depends on `training` stays as it was traced."
        )
    return [caution(Caution.SWITCHED_TO_EVAL, summary)]


def _unwrap_scalar_operands(program: ScriptProgram) -> None:
    """Turns a constant tensor with no axes into a number, as an operand of + - * or /.

    A trace saves the 0.5 of `x * 0.5` as a float64 tensor, which would make the product of an
    integer `x` float64. torch's executor turns it back (CanonicalizeOps), but not with its
    optimizations off, as they are here.
    """
    calls: dict[Any, list[Site]] = {}
    for site in program.sites:
        if site.node.kind() in _ARITHMETIC:
            calls.setdefault(site.node, []).append(site)
    for node, sites in calls.items():
        numbers = [_number_in(node.inputsAt(1), site.caller) for site in sites]
        is_constant = numbers[0] is not None and len(set(map(repr, numbers))) == 1
        if is_constant and schema_of(node).overload_name == "Tensor":
            _set_operand(program, sites[0], 1, numbers[0])


def _number_in(value: Any, call: Site | None) -> complex | None:
    """The content of a constant tensor with no axes, also of one that a caller passes."""
    if call and (passed := argument_for(value, call)) is not None:
        return _number_in(passed, call.caller)
    tensor = value.toIValue()
    if not isinstance(tensor, torch.Tensor) or tensor.dim() or tensor.dtype == torch.bool:
        return None
    return tensor.item()


def _switch_off_traced_dropout(program: ScriptProgram, training: set[str]) -> int:
    """A trace holds `training` as constants, which eval() does not reach.

    Batch normalisation is left alone, and so is refused as stateful: tracing it in training mode
    has already mixed the example input into the running statistics.
    """
    count = 0
    for site in program.sites:
        node = site.node
        if site.module not in training or not node.kind().startswith("aten::"):
            continue
        for index, argument in enumerate(getattr(schema_of(node), "arguments", ())):
            if argument.name not in _DROPOUT_OFF or not node.inputsAt(index).toIValue():
                continue
            if frames.is_traced(node.sourceRange()):
                _set_operand(program, site, index, _DROPOUT_OFF[argument.name])
                count += 1
    return count


def _set_operand(program: ScriptProgram, site: Site, index: int, constant: object) -> None:
    graph: Any = program.entry.graph if site.caller is None else program.callee(site.caller.node)
    with graph.insert_point_guard(site.node):
        site.node.replaceInput(index, graph.insertConstant(constant))


def settle_exported(program: Any) -> list[Finding]:
    """An exported program has no flag. A stock layer that trains shows that it was set."""
    count = 0
    if any("functional" in str(node.target) for node in program.graph.nodes):
        return []  # its layers were decomposed, and write their statistics through the outputs
    for node in list(program.graph.nodes):
        layers = list((node.meta.get("nn_module_stack") or {}).values())
        if not layers or not str(layers[-1][1]).startswith(_STOCK_LAYERS):
            continue
        off = dict(_DROPOUT_OFF)
        if "BatchNorm" in str(layers[-1][1]) and node.target is torch.ops.aten.add_.Tensor:
            if not node.users:  # the count of batches seen
                program.graph.erase_node(node)
            continue
        if node.target is not torch.ops.aten.batch_norm.default or node.args[3] is not None:
            off["training"] = False
        schema = getattr(node.target, "_schema", None)
        for index, argument in enumerate(schema.arguments[: len(node.args)] if schema else ()):
            if argument.name in off and node.args[index]:
                node.update_arg(index, off[argument.name])
                count += 1
    if not count:
        return []
    program.graph_module.recompile()
    summary = (
        f"The model was exported in training mode. {count} of torch's own layers were switched to "
        "eval mode. Any code of yours that depends on `training` stays as it was exported."
    )
    return [caution(Caution.SWITCHED_TO_EVAL, summary)]


def autocast_on_cpu(program: Any) -> None:
    """Makes the autocast regions of a program that has left its GPU go on casting."""
    for module in program.graph_module.modules():
        region = torch.ops.higher_order.wrap_with_autocast
        for node in module.graph.find_nodes(op="call_function", target=region):
            node.update_arg(0, "cpu")
        module.recompile()
