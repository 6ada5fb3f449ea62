"""The base of the rules for what the release that the spec names lacks, and later ones have."""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.contracts.releases import Release, release_of
from modelkiln.repairs.rule import Context, NodeRule
from modelkiln.targets.releases import forms, table


class ForOldRelease(NodeRule):
    """Matches one of its operators if the release lacks it, or lacks that form of it."""

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        name = context.spec.tensorrt_release
        return name is not None and self.is_lacking(node, context, release_of(name))

    def is_lacking(self, node: ir.Node, context: Context, release: Release) -> bool:
        form = forms.refused_form(node, context, release)
        return table.lacks_operator(node, release) or bool(form and form.is_rewritten)
