"""Writes branches and loops as the runtime's instructions. translation/flow.py traces them.

The runtime has a conditional jump, but ExecuTorch's emitter uses it only for loops whose iterations
are counted in advance and whose state has fixed shapes. And it leaves a branch's results in the
branch's own memory, which the next branch may be given too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from executorch.exir.emit._emitter import _Emitter
from executorch.exir.schema import Bool, EValue, Instruction, JumpFalseCall, KernelCall, Null

_UNBOUND = -1


def emit_branch(emitter: Any, arguments: Sequence[Any], results: list[Any]) -> list[Any]:
    """In place of the emitter's method for `cond`."""
    condition, then, otherwise, operands = arguments
    to_otherwise = _jump_unless(emitter, condition)
    _assign(emitter, _inlined(emitter, then, operands), results)
    to_the_end = _jump_unless(emitter, emitter._emit_evalue(EValue(Bool(False))))
    to_otherwise.destination_instruction = _here(emitter)
    _assign(emitter, _inlined(emitter, otherwise, operands), results)
    to_the_end.destination_instruction = _here(emitter)
    return results


def emit_loop(emitter: Any, arguments: Sequence[Any], state: list[Any]) -> list[Any]:
    """In place of the emitter's method for `scan`. The state's first item says when to stop."""
    body, start, _, operands = arguments
    _assign(emitter, start, state)
    top = _here(emitter)
    _assign(emitter, _inlined(emitter, body, [*state, _UNBOUND, *operands]), state)
    _jump_unless(emitter, state[0]).destination_instruction = top
    return state


def _here(emitter: Any) -> int:
    return int(emitter.instruction_start_offset) + len(emitter.chain.instructions)


def _jump_unless(emitter: Any, condition: Any) -> Any:
    emitter.chain.instructions.append(Instruction(jump := JumpFalseCall(condition.id, 0)))
    return jump


def _inlined(emitter: Any, body: Any, operands: Sequence[Any]) -> Any:
    inner = _Emitter(
        body,
        emitter.emitter_state,
        emitter.program_state,
        instruction_start_offset=_here(emitter),
        binding_input_values=list(operands),
    )
    inner.run()
    emitter.chain.instructions.extend(inner.chain.instructions)
    return inner.concrete_output_ids


def _assign(emitter: Any, sources: Sequence[Any], targets: Sequence[Any]) -> None:
    clone, _ = emitter._get_operator(name="aten::clone", overload="out")
    no_format = emitter._emit_evalue(EValue(Null())).id
    for source, target in zip(sources, targets, strict=True):
        operands = [source.id, no_format, target.id, target.id]
        emitter.chain.instructions.append(Instruction(KernelCall(clone, operands)))
