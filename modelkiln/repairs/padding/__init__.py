"""Gives a tensor whose size depends on the data a fixed capacity, and a count of its valid rows.

How many rows `boxes[scores > 0.7]` has depends on the data. TensorRT-RTX cannot build most such
graphs, and classic TensorRT builds only some. The engine of a padded graph always works on the
whole capacity. Where the model itself would raise, as on the maximum of no rows, the result is
undefined.

propagation.py is the pass as a whole, and walker.py goes through the graph. `sources` makes counts,
`consumers` passes them on, and counts.py bounds them. A new operator is one function in `consumers`
and one line in tests/repairs/test_padding_consumers.py.
"""
