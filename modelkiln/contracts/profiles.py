"""An engine's optimization profiles, in terms of the spec's dynamic dimensions."""

from __future__ import annotations

from modelkiln.contracts.codes import Code
from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.engine_options import EngineOptions
from modelkiln.contracts.listed_profiles import Misfit, Profile
from modelkiln.contracts.refusal import Refusal


def profiles_of(shapes: ShapeRange, options: EngineOptions) -> list[Profile]:
    """The spec's whole range, unless it lists profiles. Raises a Refusal for one that misfits."""
    try:
        return options.profiles_in(shapes)
    except Misfit as misfit:
        raise Refusal(
            Code.SPEC_MISMATCH,
            f"The engine's options do not fit the model's inputs. {misfit}",
            "The report's `inputs` has the names and ranges. Give `inputs` in the spec for others.",
        ) from None
