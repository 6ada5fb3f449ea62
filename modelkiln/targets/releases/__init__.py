"""The table of what each release of classic TensorRT takes, for one that is not installed.

None of these releases has built one of our graphs. Where a source leaves open whether a release
takes something, the table says that it does not, and the step is repaired. The sources are:

- for the operators and opsets of 8.2, 8.4, 8.5, 8.6, 10.0, 10.1 and 10.15: operators.md in the
  documentation of onnx/onnx-tensorrt, at each of those releases;
- for types, forms and ignored attributes: that parser's importers from 8.2 to 10.1, and NvInfer.h;
- for what the other releases add: CHANGELOG.md of NVIDIA/TensorRT, up to 11.1. Each has the opset
  of the newest operator that it is known to take, which may be below what it reads. A later 11.x is
  taken for 11.0;
- for ranks, branches, loops and computed sizes: NvInfer.h, NVIDIA's issue threads, and what
  TensorRT-RTX was seen to refuse;
- for the release in each JetPack: the versions that its users report.

`contracts.releases` has the opsets, the JetPacks and the build options of each release.
"""
