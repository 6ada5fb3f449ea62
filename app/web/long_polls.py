"""Holding a reply until something ends, without holding a thread or a connection."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, TypeVar

import anyio
from fastapi import Query

T = TypeVar("T")

MAX_WAIT_SECONDS = 3600
Wait = Annotated[
    float,
    Query(ge=0, le=MAX_WAIT_SECONDS, description="Hold the reply for up to this many seconds."),
]


async def until(look: Callable[[], T], ended: Callable[[T], bool], seconds: float) -> T:
    start = anyio.current_time()
    while True:
        found = await anyio.to_thread.run_sync(look)
        if ended(found) or anyio.current_time() - start >= seconds:
            return found
        # Often at first, when a short task may end, and seldom later.
        await anyio.sleep(min(0.02 + (anyio.current_time() - start) / 50, 0.5))
