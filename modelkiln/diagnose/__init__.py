"""Looks into a failed conversion, in a child of its own, and adds what it finds to the report.

`examination` starts from the failure, and gives a `Case` to the search that suits it. The other
modules are what those searches share.

| Failure                              | Search            | Finds                            |
| ------------------------------------ | ----------------- | -------------------------------- |
| A TorchScript model aborts           | `model_aborts`    | the step that it was taking      |
| An operator has no ONNX form         | `export_blockers` | every other such operator        |
| ONNX Runtime cannot load or run it   | `runtime_errors`  | the node                         |
| The graph's results differ           | `divergence`      | the first step that differs      |
| TensorRT refuses the graph           | `build_blockers`  | every node that it refuses       |
|                                      | `wider_repairs`   | the setting that gets past each  |

A node is found by its name in the error. If there is none, or the process aborts, bisection finds
the first node whose addition brings the same error.

The search for the line and the blockers has `Limits.diagnosis_seconds`. The search for a reproducer
has as much again, and so has each wider `repairs` setting. The converter kills the child at four
times that, plus its time on the GPU, and whatever was found by then stands. If the GPU is full or
its driver fails, diagnosis stops and blames no node.
"""
