"""Applies one rule to a copy of a graph."""

from __future__ import annotations

import copy
import itertools
import logging
import re
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir
from onnx_ir.passes import common as passes

from modelkiln.graph import nesting
from modelkiln.repairs.emitter import FRESH
from modelkiln.repairs.rule import Context, RepairDeclined, Rule

log = logging.getLogger(__name__)

_FRESH = re.compile(rf"({FRESH}.*_)([0-9a-f]{{12}})(.*)")


def matching(rule: Rule, context: Context) -> list[ir.Node]:
    return [node for node in context.model.graph.all_nodes() if rule.matches(node, context)]


def first_match(
    rule: Rule, context: Context, nodes: Sequence[ir.Node] | None = None, *, if_due: bool = False
) -> ir.Node | None:
    """Among `nodes`, or in the whole graph. With `if_due`, only where the spec asks for it."""
    among = context.model.graph.all_nodes() if nodes is None else nodes
    test = rule.is_due if if_due else rule.matches
    try:
        return next((node for node in among if test(node, context)), None)
    except Exception:  # an uploaded graph may hold anything
        log.exception("The repair %s cannot read the graph.", rule.code)
        return None


def applied(rule: Rule, given: Context) -> Context:
    """The result has no `changes` if the rule matched nothing, or declined it all."""
    context = replace(
        given, model=given.model.clone(), outputs=list(given.outputs), changes=[], declined=[]
    )
    for graph in context.model.graphs():  # a clone shares its types, which `dtype = ` changes
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
            value.type = copy.copy(value.type)
    if not (nodes := matching(rule, context)):
        return context
    try:
        rule.apply(nodes, context)
    except RepairDeclined as decline:
        return replace(given, changes=[], declined=[decline.at(nodes[0])])
    if context.changes:
        _tidy(context.model)
    return context


def _tidy(model: ir.Model) -> None:
    passes.TopologicalSortPass()(model)
    nesting.prune(model.graph)
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.DeduplicateInitializersPass(),
    )(model)
    _number(model)
    passes.NameFixPass()(model)
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)


def _number(model: ir.Model) -> None:
    things: list[ir.Node | ir.Value | ir.Graph] = []
    for graph in model.graphs():
        things += [graph, *graph.inputs, *graph.initializers.values()]
        for node in graph:
            things += [node, *node.outputs]
    taken = {thing.name for thing in things}
    numbers, counter = dict[str, int](), itertools.count(len(things))
    for thing in things:
        if match := _FRESH.fullmatch(thing.name or ""):
            stem, key, rest = match.groups()
            while key not in numbers or f"{stem}{numbers[key]}{rest}" in taken:
                numbers[key] = next(counter)
            thing.name = f"{stem}{numbers[key]}{rest}"
