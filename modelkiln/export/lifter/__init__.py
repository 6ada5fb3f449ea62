"""The lifter: a small compiler from TorchScript and exported programs to ONNX of opset 18.

It interprets the graph on values that stand for every input in the spec's range. What the spec
decides for the whole range is folded, and the rest becomes ONNX nodes. It is never shown an
example, so it cannot take a branch by an example's value. A side of a branch that raises is left
out, so the converted model does not check the model's asserts.

It emits ONNX directly, and not an ExportedProgram, because torch.export takes sizes 0 and 1 as
constants, and resists branches whose sides differ in shape.

It never makes an approximate graph. It refuses a model that:

- reads memory after a write, where two values share that memory on some inputs only and the cases
  are too many to tell apart;
- reads a list of run-time length after a write into one of its items;
- changes a value's rank or type between the iterations of a loop that cannot be unrolled;
- uses an operator that has neither a rule in `tensors.operators` nor a decomposition in PyTorch;
- passes one of the bounds named MAX_* in branches.py, loops.py, interpreter.py and
  `tensors.builder`.

docs/internals/lifter.md is its guide.
"""
