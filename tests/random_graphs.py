"""Seeded random ONNX graphs with extreme constants, and the inputs that strain their bounds."""

import numpy as np
import onnx_ir as ir
import onnxruntime

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.inputs import Input
from modelkiln.graph.graphs import name_uniquely

FLOAT, INT64, BOOL = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL
UNARY = [
    *("Abs", "Neg", "Relu", "Exp", "Log", "Sqrt", "Reciprocal", "Sigmoid", "Tanh", "Erf", "Floor"),
    *("Ceil", "Round", "Sign", "Sin", "Cos", "Softplus", "Softsign", "Elu", "Selu", "LeakyRelu"),
    *("HardSigmoid", "HardSwish", "Gelu", "Mish", "Softmax", "LogSoftmax", "Atan", "Asin", "Acos"),
    *("Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Identity", "LpNormalization"),
]
BINARY = ["Add", "Sub", "Mul", "Div", "Min", "Max", "Pow", "Sum", "Mean", "PRelu"]
REDUCING = ["Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "Prod", "LogSumExp", "LogSum"]
ORDERS = ["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"]
INTEGER = ["Add", "Sub", "Mul", "Min", "Max", "BitwiseAnd", "BitwiseOr", "BitwiseXor"]
NUMBERS = [0, 1, -1, 2, 3, 0.5, -0.25, 1e-5, 7.3, -40, 100, -1e4, np.inf, -np.inf]
INTEGERS = [0, 1, -1, 3, -7, 255, 2**21, 2**42 + 1, -(2**53) - 1]
RANGES = [(0, 1), (-1, 1), (0, 255), (0.5, 3), (-20, -2), (-1024, 1024)]


class RandomGraph:
    """Every tensor is rows by 4, and the number of rows is free."""

    def __init__(self, seed, steps=14):
        self.rng, self.tape = np.random.default_rng(seed), ir.tape.Tape()
        sizes = {"shape": [3, 4], "min_shape": [1, 4], "max_shape": [6, 4], "axes": ["rows", None]}
        low, high = self.pick(RANGES)
        least, most = self.pick([(0, 1), (-5, 9), (1, 2**20)])
        self.shapes = ShapeRange([
            Input(name="x", dtype="float32", low=low, high=high, **sizes),
            Input(name="n", dtype="int64", low=least, high=most, **sizes),
        ])  # fmt: skip
        self.x, n = (ir.val(name, t, ["rows", 4]) for name, t in (("x", FLOAT), ("n", INT64)))
        self.floats, self.integers = [self.x], [n]
        for _ in range(steps):
            self.step(depth=0)
        outputs = [*self.floats[1:], *self.integers[1:]]
        graph = ir.Graph([self.x, n], outputs, nodes=self.tape.nodes, opset_imports={"": 21})
        self.model = ir.Model(graph, ir_version=10)

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def op(self, name, *inputs, **attributes):
        return self.tape.op(name, inputs, attributes)

    def constant(self, value, dtype=np.float32):
        return self.op("Constant", value=ir.tensor(np.asarray(value, dtype)))

    def full(self, value):
        return self.op("Expand", value, self.op("Shape", self.x))

    def operand(self):
        is_constant = self.rng.random() < 0.4
        return self.constant(self.pick(NUMBERS)) if is_constant else self.pick(self.floats)

    def step(self, depth):
        kinds = [self.unary] * 4 + [self.binary] * 4 + [self.reduced, self.chosen, self.layer]
        kinds += [self.sized, self.clipped, self.integer, self.integer]
        kinds += [self.branch, self.loop] if depth < 2 else []
        if made := self.pick(kinds)(self.pick(self.floats), depth):
            self.floats.append(made)

    def unary(self, x, _):
        return self.op(self.pick(UNARY), x)

    def binary(self, x, _):
        return self.op(self.pick(BINARY), x, self.operand())

    def clipped(self, x, _):
        low, high = (self.pick([None, self.constant(end)]) for end in (-0.5, 6))
        return self.op("Clip", x, low, high)

    def reduced(self, x, _):
        axis = self.pick([0, 1, -1])
        if self.rng.random() < 0.2:
            return self.op("CumSum", x, self.constant(axis, np.int64), exclusive=self.pick([0, 1]))
        result = self.op(f"Reduce{self.pick(REDUCING)}", x, self.constant([axis], np.int64))
        return self.pick([self.full(result), self.op("Sub", x, result)])

    def chosen(self, x, _):
        other = self.operand()
        test = self.op(self.pick(ORDERS), *self.pick([(x, other), (other, x)]))
        test = self.pick([test, self.op("Not", test), self.op("IsNaN", x), self.op("IsInf", x)])
        return self.op("Where", test, *self.pick([(x, self.operand()), (self.operand(), x)]))

    def layer(self, x, _):
        weight, bias = (self.constant(self.rng.normal(size=size)) for size in ((4, 4), 4))
        kind = self.pick(["MatMul", "Gemm", "LayerNormalization", "Einsum", "attention"])
        if kind == "attention":
            scores = self.op("MatMul", x, self.op("Transpose", self.pick(self.floats)))
            return self.op("MatMul", self.op("Softmax", scores, axis=-1), self.pick(self.floats))
        return {
            "MatMul": lambda: self.op(kind, x, weight),
            "Gemm": lambda: self.op(kind, x, weight, bias, transB=self.pick([0, 1]), alpha=-2.0),
            "LayerNormalization": lambda: self.op(kind, x, bias, bias),
            "Einsum": lambda: self.op(kind, x, weight, equation="...i,ij->...j"),
        }[kind]()

    def sized(self, x, _):
        size = self.op("Gather", self.op("Shape", x), self.constant(self.pick([0, 1]), np.int64))
        self.integers.append(self.full(self.pick([size, self.op("ArgMax", x, axis=0)])))
        return self.op("Cast", self.pick(self.integers), to=int(FLOAT))

    def integer(self, x, _):
        n, number = self.pick(self.integers), self.constant(self.pick(INTEGERS), np.int64)
        divisor = self.constant(self.pick([3, -4, 2**30]), np.int64)
        narrow = int(self.pick([ir.DataType.INT32, ir.DataType.UINT8, BOOL]))
        made = [
            lambda: self.op(self.pick(INTEGER), n, self.pick([number, self.pick(self.integers)])),
            lambda: self.op("Div", n, divisor),
            lambda: self.op("Mod", n, divisor),
            lambda: self.op(self.pick(["Neg", "Abs", "Sign", "BitwiseNot"]), n),
            lambda: self.op("Cast", self.op("Cast", n, to=narrow), to=int(INT64)),
            lambda: self.op("Cast", x, to=int(INT64)),
            lambda: self.op("Where", self.op(self.pick(ORDERS), n, number), divisor, n),
        ]
        self.integers.append(self.pick(made)())

    def body(self, inputs, depth, results):
        outer = self.tape, self.floats, self.integers
        self.tape, self.integers = ir.tape.Tape(), [*self.integers]
        self.floats = [*self.floats, *inputs[2:] * len(self.floats)]
        if inputs:
            self.integers.append(self.full(inputs[0]))
        for _ in range(3):
            self.step(depth + 1)
        outputs = results(self.op("Identity", self.floats[-1]))
        outputs[-1].type = ir.TensorType(FLOAT)
        graph = ir.Graph(inputs, outputs, nodes=self.tape.nodes, name="body")
        self.tape, self.floats, self.integers = outer
        return graph

    def branch(self, x, depth):
        test = self.op("Less", self.op("ReduceMax", x, keepdims=0), self.constant(1))
        one, other = (self.body([], depth, lambda last: [last]) for _ in range(2))
        return self.op("If", test, then_branch=one, else_branch=other)

    def loop(self, x, depth):
        types = [(INT64, []), (BOOL, []), (FLOAT, None)]
        inputs = [ir.val(f"in{self.rng.integers(2**40)}", *each) for each in types]
        is_sum = self.rng.random() < 0.5

        def results(last):
            last = self.op("Add", inputs[2], self.op("Tanh", last)) if is_sum else last
            return [self.op("Identity", inputs[1]), last]

        count, go = self.constant(self.pick([0, 1, 3, 7]), np.int64), self.constant(True, bool)
        return self.op("Loop", count, go, x, body=self.body(inputs, depth, results))

    def runs(self):
        """Yields the outputs on inputs that lie at and between the ends of their ranges."""
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        name_uniquely(self.model)
        session = onnxruntime.InferenceSession(ir.to_proto(self.model).SerializeToString(), options)
        for rows, shares in (
            (1, [0]),
            (6, [1]),
            (6, [0]),
            (6, [0, 1]),
            (3, [0, 0.5, 1]),
            (5, None),
        ):
            feed = {}
            for item in self.shapes.inputs:
                at = self.rng.choice(shares, (rows, 4)) if shares else self.rng.random((rows, 4))
                feed[item.name] = (item.low + at * (item.high - item.low)).astype(item.dtype)
            yield session.run(None, feed)
