"""Tries each form in turn, and keeps the first that agrees with the module."""

from __future__ import annotations

import inspect
import textwrap
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from modelkiln_client.errors import SaveFailed
from modelkiln_client.examples import Example, leaves
from modelkiln_client.saving import forms
from modelkiln_client.saving.isolation import copy_of_example, copy_of_module, undisturbed

_FORMS = ("script", "trace", "export")
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def unwrapped(model: Any) -> Any:
    """Without what DataParallel, DistributedDataParallel and torch.compile put around it."""
    if not (isinstance(model, nn.Module) or _is_program(model)):
        hint = " Load these weights into their module." if isinstance(model, dict) else ""
        raise TypeError(
            f"The model must be a path or a torch module, not {type(model).__name__}.{hint}"
        )
    if isinstance(model, _PARALLEL):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if type(model).__name__ == "OptimizedModule" else model


def signature(model: Any, method: str) -> inspect.Signature:
    if _is_program(model):
        return inspect.signature(model.module().forward)
    if not hasattr(model, method):
        raise ValueError(f"{type(model).__name__} has no method '{method}'.")
    if not isinstance(model, torch.jit.ScriptModule):
        return inspect.signature(getattr(model, method))
    kind, arguments = (
        inspect.Parameter.POSITIONAL_OR_KEYWORD,
        getattr(model, method).schema.arguments,
    )
    # Whether one is missing is for the service to say.
    return inspect.Signature(
        [inspect.Parameter(a.name, kind, default=a.default_value) for a in arguments[1:]]
    )


def save(
    model: Any, example: Example | None, spec: dict[str, Any], save_as: str, folder: Path
) -> Path:
    """Fits the `constants` and `method` of `spec` to the form that was saved."""
    if save_as != "auto" and save_as not in _FORMS:
        raise ValueError(f"save_as must be auto, script, trace or export, not {save_as!r}.")
    name = getattr(model, "original_name", type(model).__name__)
    spec.setdefault("name", name)
    with undisturbed(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls TorchScript deprecated
        if _is_program(model):
            torch.export.save(model, str(folder / "model.pt2"))
            return folder / "model.pt2"
        if isinstance(model, torch.jit.ScriptModule):
            torch.jit.save(model, str(folder / "model.pt"))
            _add_constants(spec, example)
            return folder / "model.pt"
        is_pretrained = type(model).__module__.startswith("transformers.")
        if is_pretrained and example is None and save_as == "auto":
            cast(Any, model).save_pretrained(folder / "model")
            return folder / "model"
        method, causes = spec.get("method", "forward"), []
        wanted = None if example is None else _reference(model, method, example)
        for form in _FORMS if save_as == "auto" else (save_as,):
            path = folder / ("model.pt2" if form == "export" else "model.pt")
            try:
                with undisturbed():
                    run = _write(form, model, path, example, spec, wary=save_as == "auto")
                if example is not None and wanted is not None:
                    with undisturbed():
                        _compare(run(copy_of_example(example)), wanted)
            except OSError as error:
                if error.errno:  # a full disk, and not a class whose source cannot be found
                    raise
                causes.append(_cause(form, error))
            except Exception as error:
                causes.append(_cause(form, error))
            else:
                if form == "script":
                    _add_constants(spec, example)
                else:
                    spec.pop("method", None)
                return path
    causes[:0] = ["Give no example inputs, and it is sent as its folder."] * is_pretrained
    raise SaveFailed("\n\n".join([f"{name} cannot be saved. Nothing was sent.", *causes]))


def _is_program(model: object) -> bool:
    return type(model).__name__ == "ExportedProgram"


def _add_constants(spec: dict[str, Any], example: Example | None) -> None:
    if example is not None:
        spec["constants"] = {**example.constants, **(spec.get("constants") or {})}


def _write(
    form: str,
    model: nn.Module,
    path: Path,
    example: Example | None,
    spec: dict[str, Any],
    *,
    wary: bool,
) -> Callable[[Example], Any]:
    method = spec.get("method", "forward")
    if form == "script":
        if example is not None and not example.fits_a_spec:
            raise forms.Unfaithful("It needs each argument to be all tensors, or all plain values.")
        return forms.script(copy_of_module(model), method, path)
    if example is None:
        raise forms.Unfaithful("It needs example inputs.")
    if spec.get("constants"):
        raise forms.Unfaithful("It needs the spec's constants among the example inputs instead.")
    module, example = copy_of_module(model), copy_of_example(example)
    if form == "trace":
        return forms.trace(module, method, path, example, wary=wary)
    return forms.export(module, method, path, example, spec["inputs"])


def _reference(model: nn.Module, method: str, example: Example) -> list[torch.Tensor]:
    try:
        with undisturbed():
            run = forms.entry(copy_of_module(model), method)
            return _numbers(copy_of_example(example).call(run))
    except Exception as error:
        raise SaveFailed(
            f"A copy of {type(model).__name__}, on the CPU and in eval mode, fails on the example "
            f"inputs. Nothing was sent.\n\n{type(error).__name__}: {error}"
        ) from error


def _numbers(result: Any) -> list[torch.Tensor]:
    if hasattr(result, "__dataclass_fields__") and not isinstance(result, dict):
        result = vars(result)
    kinds = (torch.Tensor, int, float)
    return [torch.as_tensor(v).detach() for _, v in leaves(result) if isinstance(v, kinds)]


def _compare(result: Any, wanted: list[torch.Tensor]) -> None:
    """The service takes the file as the truth, so only here can it be held against the module."""
    got = _numbers(result)
    if [item.shape for item in got] != [item.shape for item in wanted]:
        raise forms.Unfaithful("On the example, its results have other shapes than the module's.")
    for index, (ours, theirs) in enumerate(zip(got, wanted)):
        if theirs.is_floating_point() or theirs.is_complex():
            finite = theirs[theirs.isfinite()].abs()
            atol = max(1e-4 * float(finite.max()) if finite.numel() else 0, 1e-6)
            same = torch.allclose(ours.to(theirs.dtype), theirs, 1e-3, atol, equal_nan=True)
        else:
            same = bool((ours == theirs).all())
        if not same:
            raise forms.Unfaithful(f"On the example, its result {index} differs from the module's.")


def _cause(form: str, error: Exception) -> str:
    kind = "" if isinstance(error, forms.Unfaithful) else f"{type(error).__name__}: "
    lines = f"{kind}{str(error).strip()}".expandtabs(4).split("\n")
    shown = "\n".join(lines[:30] + ["..."] * (len(lines) > 30))
    return f"{form}:\n{textwrap.indent(shown, '  ')}"
