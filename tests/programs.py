"""Hypothesis strategies that write small TorchScript programs.

The variables are fixed: matrices `a`, `b` and `c` of the input's shape, which may be one tensor; a
view `v`; numbers; three lists; a dict; and an optional. Every value is a small whole number, so
that torch and the graph take the same branches and must agree exactly.
"""

import hashlib
import io
import linecache
import math

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from modelkiln.contracts.refusal import Refusal
from tests.lifting import free, lifted

RESULT = "return a, b, c, v, i, j, f, torch.stack(items), torch.tensor(sizes), table['p'], maybe"
_HEAD = """def program(x: Tensor, y: Tensor):
    n, m = x.size(0), x.size(1)
    a, b, c = x.clone(), y.clone(), x + y
    v = a[:1]
    i, j, f, t = n, 1, 0.5, 0
    items, sizes, table = [x * 2], [m], {'p': y * 2}
    pairs = [(n, x * 3)]
    maybe: int | None = 1
"""
_GRAMMAR = {
    "M": ["a", "b", "c"],
    "I": ["i", "j"],
    "K": ["-3", "-2", "-1", "0", "1", "2", "3", "5"],
    "D": ["-3", "-2", "2", "3"],
    "AXIS": ["0", "1", "-1"],
    "ATOM": ["n", "m", "i", "j", "t", "<K>", "len(items)", "sizes[-1]", "v.numel()"],
    "INT": [
        *["<ATOM>"] * 4,
        *["(<ATOM> + <INT>)", "(<INT> - <ATOM>)", "(<ATOM> * <ATOM> % 11)", "(<INT> // <D>)"],
        *["(<INT> % <D>)", "min(<INT>, <ATOM>)", "max(<INT>, <ATOM>)", "abs(<INT>)"],
        *["(<ATOM> // m)", "(<ATOM> % n)", "int(<FLOAT>)", "int(round(<FLOAT>))"],
        *["math.ceil(<FLOAT>)", "int(<M>[0, 0])", "int(<M>.max().item())", "sum(sizes)"],
        *["int((<M> > 0).sum())", "(<ATOM> if <IF> else <ATOM>)", "sizes[<ATOM> % len(sizes)]"],
    ],
    "FLOAT": ["f", "(<ATOM> / <D>)", "(<ATOM> * 0.3)", "(n / m)", "(f - <ATOM>)", "(f // 0.75)"],
    "IF": [
        *["<INT> < <INT>", "<ATOM> == <INT>", "n > m", "n % 2 == 0", "m >= 3", "n == 1"],
        *["bool(<M>.sum() > <K>)", "bool((v > 1).any())", "<FLOAT> > 1.0", "maybe is None"],
        *["(<IF> and <IF>)", "(<IF> or <IF>)", "(not <IF>)", "<ATOM> in sizes"],
    ],
    "MATRIX": [
        *["<M> + <M>", "<M> - <INT>", "<M> * <M> % <D>", "<M> // <D>", "torch.fmod(<M>, <D>)"],
        *["torch.where(<M> > 0, <M>, <M>)", "<M>.flip(<AXIS>)", "<M>.roll(<INT>, <AXIS>)"],
        *["<M> + v.sum()", "<M> - <M>[-1]", "<M>.clamp(min=<INT>)", "<M>.clone()", "table['p']"],
        *["items[-1]", "items[<INT> % len(items)]", "<M>.contiguous()", "<M>.t().reshape(n, m)"],
        *["<M>.view(n, m)", "torch.cat([<M>[1:], <M>[:1]])", "<M>", "<M>.cumsum(<AXIS>) % 5"],
    ],
    "VIEW": [
        *["<M>[<INT>:]", "<M>[:, :<INT>]", "<M>[<K>:<INT>, ::2]", "<M>.t()", "<M>.t()[1:]"],
        *["<M>[<INT> % n].unsqueeze(0)", "<M>.reshape(-1, 1)", "<M>.diagonal()[None]"],
        *[
            "<M>.chunk(2, <AXIS>)[0]",
            "<M>.unbind(1)[-1][None]",
            "<M>.split(2)[-1]",
            "v[1:]",
            "v.t()",
            "v[:, ::2]",
            "<M>[:, -1:]",
        ],
    ],
    "DO": [
        *["<M> = <MATRIX>"] * 4,
        *["<I> = <INT>"] * 3,
        *["v = <VIEW>"] * 2,
        *["<M> += <INT>", "<M>.sub_(<M>.clone())", "<M>.clamp_(<K>, 6)", "<M>.neg_()"],
        *["<VIEW>.add_(<INT>)", "<VIEW>.zero_()", "v.mul_(-1)", "v.fill_(<INT>)", "v += 1"],
        *["<M>[<INT> % n] = <M>[0] + 1", "<M>[:, <INT> % m] = <K>", "<M>[<M> > 1] = <K>"],
        *["<M>[1:] = <M>[:-1].clone()", "<M>.view(-1)[<INT> % m] += 2", "<M>, <M> = <M>, <M>"],
        *["items.append(<MATRIX>)", "items[0] = <MATRIX>", "items[-1].add_(1)", "f = <FLOAT>"],
        *["sizes.append(<INT>)", "sizes[0] += <INT>", "sizes = sizes[::-1]", "items.reverse()"],
        *["items = list(<M>.clone().expand(m, n, m).clone().unbind())", "items = items.copy()"],
        *["sizes = torch.jit.annotate(list[int], <M>[0].long().tolist())", "<I> = max(sizes)"],
        *["table['p'] = <MATRIX>", "maybe = <INT>", "maybe = None", "assert <IF> or n > 2"],
        *["items = items[<K>:] + [x + 0]", "items = items[::-2]", "items.insert(<INT>, <MATRIX>)"],
        *[
            "sizes = [n] + sizes[<INT>:<K>:-1]",
            "sizes.extend(sizes[:<INT>])",
            "<I>, <M> = pairs[0]",
        ],
        *["pairs.append((<INT>, <MATRIX>))", "pairs.reverse()", "<I>, <M> = pairs[-1]"],
        *["table['p'].add_(1)", "items[0].neg_()", "pairs[0][1].zero_()"] * 2,
        *["if len(items) > 1: <M> = items.pop()", "if maybe is not None: <I> = maybe"],
    ],
    "LOOP": [
        *["for t in range(3):", "for t in range(n):", "for t in range(<INT> % 4):"],
        *["for t in range(m - 1, -1, -2):", "for t, piece in enumerate(x.split(2)):"],
    ],
}


def _expand(draw, text, depth=0):
    for name, options in _GRAMMAR.items():
        while (mark := f"<{name}>") in text:
            option = draw(st.sampled_from(options[:3] if depth > 2 else options))
            text = text.replace(mark, _expand(draw, option, depth + 1), 1)
    return text


def _block(draw, depth, in_loop):
    lines = []
    for _ in range(draw(st.integers(1, 3) if depth else st.integers(2, 7))):
        kinds = ["do"] * 5 + ["if", "else", "for", "while", "leave"] * (depth < 2)
        kind = draw(st.sampled_from(kinds))
        if kind == "do":
            lines.append(_expand(draw, "<DO>"))
        elif kind == "leave":
            way = draw(st.sampled_from(["break", "continue"] if in_loop else ["RETURN"]))
            lines += [_expand(draw, "if <IF>:"), f"    {way}"]
        elif kind == "while":
            turn = f"turn{depth}"
            lines += [f"{turn} = 0", _expand(draw, f"while {turn} < 3 and <IF>:")]
            lines += _indented([f"{turn} += 1", *_block(draw, depth + 1, True)])
        else:
            lines.append(_expand(draw, "<LOOP>" if kind == "for" else "if <IF>:"))
            lines += _indented(_block(draw, depth + 1, in_loop or kind == "for"))
            if kind == "else":
                lines += ["else:", *_indented(_block(draw, depth + 1, in_loop))]
    return lines


def _indented(lines):
    return [f"    {line}" for line in lines]


@st.composite
def programs(draw):
    body = "\n".join(_indented([*_block(draw, 0, False), "RETURN"]))
    return _HEAD + body.replace("RETURN", RESULT.replace("maybe", "-9 if maybe is None else maybe"))


def _scripted(text):
    name = f"program_{hashlib.sha256(text.encode()).hexdigest()}"
    linecache.cache[name] = (len(text), None, f"{text}\n".splitlines(keepends=True), name)
    names = {"__name__": name, "torch": torch, "math": math, "Tensor": torch.Tensor}
    exec(compile(text, name, "exec"), names)
    return torch.jit.script(names["program"])


def verdict(text, dtype="float32"):
    """`agrees`, `refused` or `invalid`. A graph that gives other results fails the test."""
    inputs = [free(name, [1, 1], [5, 4], dtype) for name in "xy"]
    try:
        function = _scripted(text)
        torch.jit.load(io.BytesIO(function.save_to_buffer()))  # it cannot read all that it writes
        with torch.jit.optimized_execution(False):
            function(*(torch.ones(5, 4, dtype=getattr(torch, dtype)) for _ in "xy"))
    except (RuntimeError, torch.jit.Error):
        return "invalid"
    try:
        graphs = [lifted(function, *inputs, optimize=optimize) for optimize in (False, True)]
    except torch.jit.Error:
        return "invalid"
    except Refusal as refusal:
        if refusal.code != "not-liftable":
            pytest.fail(f"{refusal.cause}\n{refusal.detail}")
        return "refused"
    rng = np.random.default_rng(0)
    for shape in np.ndindex(5, 4):
        feed = {name: rng.integers(-4, 5, np.add(shape, 1)).astype(dtype) for name in "xy"}
        try:
            wanted = graphs[0].source.run(feed).values()
        except (RuntimeError, torch.jit.Error):
            continue
        if all(np.abs(result).max(initial=0) < 2**20 for result in wanted):
            for graph in graphs:
                graph.check(feed)
    return "agrees"
