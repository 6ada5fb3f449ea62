"""The workers of the whole service, and what waits for them."""

from __future__ import annotations

from collections.abc import Iterator
from importlib.metadata import version

from sqlalchemy.orm import Session

from app.operations.doctor.findings import Finding
from app.pools import service as pools
from app.pools.schemas import Pool, Worker

_MEND = "Fix that on its machine. The worker then goes on by itself."


def examine(session: Session) -> list[Finding]:
    fleet = pools.fleet(session)
    live = [worker for worker in fleet.items if worker.live]
    troubled = [
        Finding("workers", "fault", f"The worker on {w.host} takes no work. {w.trouble}", _MEND)
        for w in fleet.items
        if w.trouble
    ]
    return [*map(_of_pool, fleet.pools), *troubled, *_of_workers(live)]


def _of_pool(pool: Pool) -> Finding:
    counts = f"live workers {pool.workers}, running {pool.running}, queued {pool.queued}"
    detail = f"The pool '{pool.name}': {counts}."
    if not pool.workers:
        fix = f"Start one: modelkiln worker --pool {pool.name}"
        return Finding("workers", "fault" if pool.queued else "warning", detail, fix)
    if pool.mixed:
        detail += " They differ in GPU or TensorRT, so an engine may not load where it is wanted."
        return Finding("workers", "warning", detail, "Give each kind a --pool of its own.")
    return Finding("workers", "ok", detail)


def _of_workers(live: list[Worker]) -> Iterator[Finding]:
    ours = version("modelkiln")
    if others := sorted({f"{w.host} ({w.version})" for w in live if w.version != ours}):
        detail = f"This is modelkiln {ours}, and another release runs on {', '.join(others)}."
        yield Finding("workers", "warning", detail, "Run one release everywhere.")
    for host, fault in sorted({(w.host, fault) for w in live for fault in w.faults()}):
        yield Finding("workers", "warning", f"On {host}: {fault}", "Then restart that worker.")
    if hosts := sorted({worker.host for worker in live if not worker.confined}):
        detail = f"Models run unconfined on {', '.join(hosts)}."
        yield Finding("workers", "warning", detail, "Run `modelkiln doctor` there to see why.")
