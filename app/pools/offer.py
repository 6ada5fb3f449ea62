"""Which targets each pool's workers have."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.storage.clock import now
from app.storage.tables import Worker
from modelkiln.contracts.targets import TARGET_FACTS

LISTED_FOR = timedelta(hours=1)
"""A worker that has been gone for less than this is expected back."""
SETTLES_IN = timedelta(minutes=10)
"""Workers that are started together have all joined by then."""
OPERATOR_ONLY = (
    "Only what the operator's own key submits is run, unless MODELKILN_ALLOW_UNCONFINED=1 is set."
)


@dataclass(frozen=True)
class Offer:
    live: Mapping[str, set[str]]
    """By pool, for those that have a live worker."""
    lately: Mapping[str, set[str]]
    """With the targets of the workers that are expected back."""
    settled: set[str]
    open_to_all: set[str]
    """The pools with a worker, live or expected back, that takes the models of every key."""

    @classmethod
    def now(cls, session: Session) -> Self:
        live, lately, settled = dict[str, set[str]](), dict[str, set[str]](), set[str]()
        open_to_all = set[str]()
        for worker in session.scalars(select(Worker).where(Worker.live_until > now() - LISTED_FOR)):
            lately.setdefault(worker.pool, set()).update(worker.machine["targets"])
            if not worker.operator_only:
                open_to_all.add(worker.pool)
            if worker.live_until > now():
                live.setdefault(worker.pool, set()).update(worker.machine["targets"])
                if worker.started_at < now() - SETTLES_IN:
                    settled.add(worker.pool)
        return cls(live, lately, settled, open_to_all)

    def lacks(self, pool: str, target: str) -> bool:
        """Not while no worker is live: the one that is starting may have anything."""
        return pool in self.live and target not in self.lately[pool]

    def objection(self, pool: str, target: str) -> str | None:
        if not self.lacks(pool, target):
            return None
        return (
            f"no worker of the pool '{pool}' has the target {target}. "
            f"{self.alternatives(pool, target)} {how_to_add(pool, target)}"
        )

    def alternatives(self, pool: str, target: str) -> str:
        here = f"Its workers have {', '.join(sorted(self.lately[pool]))}."
        others = sorted(name for name, targets in self.live.items() if target in targets)
        return f"{here} For {target}, set `pool` to {' or '.join(others)}." if others else here


def how_to_add(pool: str, target: str) -> str:
    extra = next((facts.extra for facts in TARGET_FACTS.values() if facts.name == target), None)
    install = f'pip install "modelkiln[{extra}]" && ' if extra else ""
    return f"Start one that has it with: {install}modelkiln worker --pool {pool}"
