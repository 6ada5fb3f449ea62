"""Which jobs each pool can take, from one reading of the workers' table."""

from __future__ import annotations

from datetime import timedelta

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.keys.callers import Caller
from app.storage.clock import now
from app.storage.tables import DEFAULT_POOL, Worker
from app.web.problems import ApiError, invalid
from modelkiln.contracts.machine import Fault
from modelkiln.contracts.parsing import FieldError
from modelkiln.contracts.spec import Spec
from modelkiln.contracts.targets import TARGET_FACTS

LISTED_FOR = timedelta(hours=1)
"""A worker that has been gone for less than this is expected back."""
SETTLES_IN = timedelta(minutes=10)
"""Workers that are started together have all joined by then."""
OPERATOR_ONLY = (
    "Only what the operator's own key submits is run, unless MODELKILN_ALLOW_UNCONFINED=1 is set."
)
UNCONFINED = f"The workers cannot confine models. {OPERATOR_ONLY}"


class Offer:
    def __init__(self, session: Session) -> None:
        self.workers = session.scalars(select(Worker).order_by(Worker.pool, Worker.id.desc())).all()
        self.pools = sorted({DEFAULT_POOL, *(worker.pool for worker in self.workers)})
        self.live: dict[str, set[str]] = {}
        """The targets of each pool that has a live worker."""
        self.lately: dict[str, set[str]] = {}
        """The same, with the workers that are expected back."""
        self.settled: set[str] = set()
        self._open_to_all: set[str] = set()
        for worker in (w for w in self.workers if w.live_until > now() - LISTED_FOR):
            self.lately.setdefault(worker.pool, set()).update(worker.machine["targets"])
            if not worker.operator_only:
                self._open_to_all.add(worker.pool)
            if worker.live_until > now():
                self.live.setdefault(worker.pool, set()).update(worker.machine["targets"])
                if worker.started_at < now() - SETTLES_IN:
                    self.settled.add(worker.pool)

    def lacks(self, pool: str, target: str) -> bool:
        """False while no worker is live, since the one that is starting may have any target."""
        return pool in self.live and target not in self.lately[pool]

    def fault_in(self, spec: Spec, prefix: str = "") -> FieldError | None:
        """Why no worker would ever take a job of this spec."""
        pool, target = spec.pool or DEFAULT_POOL, spec.target
        if pool not in self.pools:
            message = (
                f"no worker has joined the pool '{pool}'; the pools are {', '.join(self.pools)}. "
                f"A new one begins with: modelkiln worker --pool {pool}"
            )
            return FieldError(field=f"{prefix}pool", message=message)
        if self.lacks(pool, target):
            message = (
                f"no worker of the pool '{pool}' has the target {target}. "
                f"{self.alternatives(pool, target)} {self.cure(pool, target)}"
            )
            return FieldError(field=f"{prefix}target", message=message)
        return None

    def require_served(self, spec: Spec, prefix: str = "") -> None:
        if fault := self.fault_in(spec, prefix):
            raise invalid(fault.field, fault.message)

    def require_trust(self, caller: Caller | None, pool: str | None = None) -> None:
        """Refuses a key whose model no worker would run, or none of that pool."""
        is_closed = (self.live and not self._open_to_all) or (
            pool in self.live and pool not in self._open_to_all
        )
        if is_closed and caller and not caller.is_operator:
            raise ApiError(403, UNCONFINED)

    def cure(self, pool: str, target: str) -> str:
        """Says how the pool gets the target: by fixing a worker's fault, or with a new worker."""
        for worker in self.workers:
            told = worker.machine.get("target_faults", {}).get(target)
            if told and worker.pool == pool and worker.live_until > now():
                fault = Fault.model_validate(told)
                if not fault.is_of_a_missing_extra:
                    return f"{fault} Then restart the worker."
        extra = (facts := TARGET_FACTS.get(target)) and facts.extra
        install = f'pip install "modelkiln[{extra}]" && ' if extra else ""
        return f"Start one that has it with: {install}modelkiln worker --pool {pool}"

    def alternatives(self, pool: str, target: str) -> str:
        here = f"Its workers have {', '.join(sorted(self.lately[pool]))}."
        others = sorted(name for name, targets in self.live.items() if target in targets)
        return f"{here} For {target}, set `pool` to {' or '.join(others)}." if others else here
