"""Recognises a new checkpoint of a model that was converted before.

A job follows a recipe if the spec and the versions are the same, and the model has the same
signature, operators and number of weights. It skips the candidates that lost, the builds that were
refused or wrong, and the searches. Its graph is still exported anew, and verified on every test
input.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

import onnx_ir as ir

from modelkiln.contracts import identity
from modelkiln.contracts.recipe import Recipe
from modelkiln.contracts.report import Report
from modelkiln.contracts.spec import Spec
from modelkiln.export.route import Route
from modelkiln.graph import graphs
from modelkiln.pipeline.candidate import Candidate
from modelkiln.repairs.repairer import name_of
from modelkiln.repairs.rule import Rule

_LAYERS = {"BatchNormalization", "Conv", "ConvTranspose", "Gemm", "GRU", "InstanceNormalization"}
_LAYERS |= {"LayerNormalization", "LSTM", "MatMul", "PRelu", "RNN"}
_MOST_VALUES_OF_A_SIZE = 64


def outline_of(report: Report, spec: Spec) -> str:
    """From what `inspect` found. An archive's code is no guide: each trace has other names."""
    found = report.model_dump(include={"model", "inputs"})
    return identity.digest(found, identity.of_spec(spec), identity.of_installation())


def of(candidate: Candidate, outline: str) -> Recipe:
    return Recipe(
        model=outline,
        route=candidate.route.name,
        optimized=candidate.optimized,
        repairs=[name_of(step.rule) for step in candidate.repairs],
        kept=candidate.lowered.kept if candidate.lowered else [],
        unfused=dict(candidate.unfused),
        cures=list(candidate.cures),
        structure=candidate.structure,
    )


def fitting(
    recipes: Iterable[Recipe], outline: str, routes: Iterable[Route], rules: Iterable[Rule]
) -> Recipe | None:
    """Gives the first of that model, but none that names a route or a rule which is gone."""
    route_names, rule_names = {route.name for route in routes}, set(map(name_of, rules))
    usable = (r for r in recipes if r.route in route_names and rule_names.issuperset(r.repairs))
    return next((recipe for recipe in usable if recipe.model == outline), None)


def structure_of(model: ir.Model) -> str:
    """Equal for two graphs that differ only in weights, and so in no rank or size."""
    digest = hashlib.sha256(repr(model.opset_imports).encode())
    for graph in (*model.graphs(), *(function.graph for function in model.functions.values())):
        ends = [(v.name, v.type, v.shape) for v in (*graph.inputs, *graph.outputs)]
        digest.update(repr(ends).encode())
        for value in graph.initializers.values():
            assert value.const_value is not None
            is_weight = all(user.op_type in _LAYERS for user in value.consumers())
            digest.update(str(value.name).encode() + _tensor(value.const_value, is_weight))
        for node in graph:
            names = [value and value.name for value in (*node.inputs, None, *node.outputs)]
            digest.update(repr((node.op_identifier(), names, len(graphs.subgraphs(node)))).encode())
            for name, attribute in node.attributes.items():
                digest.update(name.encode() + _attribute(attribute))
    return digest.hexdigest()


def _attribute(attribute: ir.Attr) -> bytes:
    if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
        return _tensor(attribute.as_tensor(), is_weight=False)
    return b"" if attribute.type == ir.AttributeType.GRAPH else repr(attribute).encode()


def _tensor(tensor: ir.TensorProtocol, is_weight: bool) -> bytes:
    """Integers and short floats can decide a size, so their values count."""
    outline = f"{tensor.dtype}{tensor.shape}".encode()
    if tensor.dtype.is_floating_point() and (is_weight or tensor.size > _MOST_VALUES_OF_A_SIZE):
        return outline
    return outline + (b"" if tensor.dtype == ir.DataType.STRING else tensor.tobytes())
