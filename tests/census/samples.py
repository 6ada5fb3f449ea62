"""PyTorch's operators, and its own samples for each (OpInfo) as functions of their tensors."""

import itertools
from functools import cache

import numpy as np
import torch
from torch.utils import _pytree as pytree

from modelkiln.contracts.inputs import Input

# What they return is whatever the memory held.
UNDEFINED = ("empty", "new_empty", "resize_", "resize_as_")
RANDOM = (
    *("bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal"),
    *("uniform", "rand_like", "randint", "randint_like", "randn", "randn_like", "rrelu"),
    *("dropout", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"),
    *("fractional_max_pool2d", "fractional_max_pool3d", "pca_lowrank", "svd_lowrank"),
)


@cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db}


def left_out(op):
    """Why it is not one of the public, deterministic float32 operators; None if it is one."""
    if torch.float32 not in op.supported_dtypes("cpu") or op.name.startswith("jiterator"):
        return "no float32 on the CPU"
    is_private = op.name.startswith(("_", "torch.ops.")) and not op.name.endswith("__")
    if is_private or op.name.endswith("_backward"):
        return "private"
    if op.name.removeprefix("nn.functional.") in RANDOM or op.name.startswith(UNDEFINED):
        return "not deterministic"
    return None


def chosen(op, dtype, count, usable=lambda sample: True):
    """Spread over the operator's samples, which begin with the simplest."""
    if dtype not in op.supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    samples, found = list(itertools.islice(op.sample_inputs("cpu", dtype), 500)), {}
    for index in range(count):
        start = (2 * index + 1) * len(samples) // (2 * count)
        places = (at % len(samples) for at in range(start, start + min(len(samples), 12)))
        fresh = (at for at in places if at not in found and usable(samples[at]))
        found |= {at: samples[at] for at in itertools.islice(fresh, 1)}
    return [found[at] for at in sorted(found)]


class Call:
    """A sample as a function of its tensors. A complex one is passed as pairs of floats."""

    def __init__(self, op, sample):
        self.op = op
        self.leaves, self.tree = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]
        real = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in self.tensors]
        self.feed = {f"t{i}": t.detach().numpy().copy() for i, t in enumerate(real)}

    def _arguments(self, given):
        waiting = iter(given)
        leaves = [next(waiting) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        return pytree.tree_unflatten(leaves, self.tree)

    def example(self):
        return tuple(torch.tensor(array) for array in self.feed.values())

    def results(self, given, operator=None):
        pairs = zip(given, self.tensors, strict=True)
        given = [torch.view_as_complex(x) if t.is_complex() else x for x, t in pairs]
        positions, keywords = self._arguments(given)
        return tuple(pytree.tree_leaves((operator or self.op.op)(*positions, **keywords)))

    def traced(self, operator=None):
        return torch.jit.trace(
            lambda *given: self.results(given, operator), self.example(), check_trace=False
        )

    def in_place(self):
        def operator(x, *others, **keywords):
            self.op.inplace_variant(target := x.clone(), *others, **keywords)
            return target

        return self.traced(operator)

    def scripted(self):
        class Name(str):
            __repr__ = str.__str__

        positions, keywords = self._arguments(
            Name(f"torch.view_as_complex({name})" if tensor.is_complex() else name)
            for name, tensor in zip(self.feed, self.tensors, strict=True)
        )
        text = ", ".join([*map(repr, positions), *(f"{k}={v!r}" for k, v in keywords.items())])
        source = f"def f({', '.join(self.feed)}):\n    return torch.{self.op.name}({text})"
        names = {"torch": torch, "inf": float("inf"), "nan": float("nan")}
        unit = torch._C.CompilationUnit()
        unit.define(source, torch._jit_internal.createResolutionCallbackFromEnv(Names(names)))
        return unit.find_function("f")

    def inputs(self, free):
        """With `free`, the axes of each size above 2 are one dimension, from 1 to 3 above it."""
        for (name, array), tensor in zip(self.feed.items(), self.tensors, strict=True):
            varies = [free and size > 2 for size in tensor.shape] + [False] * tensor.is_complex()
            axes = list(zip(array.shape, varies, strict=True))
            yield Input(
                name=name,
                dtype=array.dtype.name,
                shape=list(array.shape),
                min_shape=[1 if is_free else size for size, is_free in axes],
                max_shape=[size + 3 * is_free for size, is_free in axes],
                axes=[f"n{size}" if is_free else None for size, is_free in axes],
            )

    def feeds(self, shapes):
        """The sample, and at other sizes its values again, so that they stay in the domain."""
        yield self.feed
        rng = np.random.default_rng(0)
        choices = [{d: d.least for d in shapes.dynamic}, {d: d.most for d in shapes.dynamic}]
        choices += [{d: int(rng.integers(1, d.most)) for d in shapes.dynamic} for _ in range(3)]
        for sizes in choices if shapes.dynamic else ():
            yield {n: refilled(self.feed[n], s, rng) for n, s in shapes.shapes_at(sizes).items()}


class Names:
    def __init__(self, names):
        vars(self).update(names)


def refilled(array, shape, rng):
    values = np.resize(rng.permutation(array.reshape(-1)), shape)
    if array.dtype.kind == "f":  # without ties, whose order torch leaves open
        values[np.isnan(values)] = 0.5  # runtimes' max and sort do not pass NaN on
        values *= 1 - 0.01 * rng.random(shape)
    return values
