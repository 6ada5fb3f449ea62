"""A job's side of the timing cache. sandbox/timing_caches.py brings and takes the files.

Classic TensorRT times its kernels as it builds. With the cache, it does so once for each kind of
layer.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from modelkiln.sandbox.timing_caches import GIVEN, LEFT
from modelkiln.targets.tensorrt.flavour import Flavour
from modelkiln.targets.tensorrt.options import unavailable

log = logging.getLogger(__name__)


def folder_for(flavour: Flavour, wanted: bool | None, folder: Path | None) -> Path | None:
    """None if no cache is used. Raises a Refusal if one is demanded and cannot be."""
    if wanted and flavour.is_rtx:
        why = f"{flavour.title} has deprecated its timing cache, which now does nothing."
        raise unavailable("timing_cache", why)
    if wanted and folder is None:
        hint = "Name one in MODELKILN_TIMING_CACHE, or with Converter(timing_cache=...)."
        raise unavailable("timing_cache", "no folder is set to keep it in.", hint)
    return None if wanted is False or flavour.is_rtx else folder


@contextmanager
def attached(config: Any, folder: Path | None) -> Iterator[None]:
    """Leaves one cache with all that the given ones and this build have timed."""
    if folder is None:
        yield
        return
    cache, files = config.create_timing_cache(b""), sorted(folder.glob(f"*{GIVEN}"))
    others = (config.create_timing_cache(file.read_bytes()) for file in files)
    # One from another GPU or version is left out, as its times would mislead.
    used = sum(other is not None and bool(cache.combine(other, False)) for other in others)
    if not config.set_timing_cache(cache, False):
        raise unavailable("timing_cache", "the builder does not take one.", "Set it to false.")
    log.info("The timing cache starts from %d of %d saved files.", used, len(files))
    yield
    (folder / LEFT).write_bytes(memoryview(config.get_timing_cache().serialize()))
