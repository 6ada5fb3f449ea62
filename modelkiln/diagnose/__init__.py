"""Looks into a failed conversion, in a child of its own. docs/diagnosis.md describes how.

`examination` starts from the failure, and gives a `Case` to the search that suits it:
`model_aborts`, `export_blockers`, `runtime_errors`, `divergence`, `build_blockers` or
`wider_repairs`. The other modules are what those searches share.
"""
