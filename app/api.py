"""The HTTP application."""

from __future__ import annotations

import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import Depends, FastAPI, Request

from app.callbacks import endpoints as callbacks
from app.dashboard import errors, site
from app.histories import endpoints as histories
from app.hooks import endpoints as hooks
from app.hooks.intake import Intake
from app.jobs import endpoints as jobs
from app.jobs import outputs
from app.jobs.watcher import Watcher
from app.keys import endpoints as keys
from app.keys.gate import Needs, TheCaller
from app.keys.keyring import Keyring
from app.metrics import endpoints as metrics
from app.pools import endpoints as pools
from app.reports import endpoints as reports
from app.storage.backend import Backend
from app.upkeep import retention, sweeper
from app.uploads import endpoints as uploads
from app.web import health, problems
from app.web.bodies import SmallBodies
from app.web.openapi import add_problem_schema
from app.web.prefix import PathPrefix

_OF_JOBS = (jobs, outputs, histories, uploads, reports)
_ROUTERS = (
    *((feature.router, Needs("read", "submit")) for feature in _OF_JOBS),
    *((feature.router, Needs("read", "admin")) for feature in (hooks, callbacks, pools)),
    (keys.router, Needs("admin", "admin")),
)


def _guard(needs: Needs) -> Callable[..., Awaitable[None]]:
    async def guard(request: Request, caller: TheCaller) -> None:
        needs.check(request, caller)

    return guard


def create_app(backend: Backend, admin_key: str) -> FastAPI:
    @asynccontextmanager
    async def sweeping(_: FastAPI) -> AsyncIterator[None]:
        stop = threading.Event()
        for chore in (sweeper.sweep_until, retention.tidy_until):  # either may be cut short
            threading.Thread(target=chore, args=(stop, backend), daemon=True).start()
        yield
        stop.set()

    app = FastAPI(
        title="modelkiln",
        summary="Turns PyTorch models into verified ONNX files and TensorRT engines.",
        version=version("modelkiln"),
        lifespan=sweeping,
        # FastAPI's own documentation pages load their scripts from another host; we serve ours.
        docs_url=None,
        redoc_url=None,
        separate_input_output_schemas=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.backend, app.state.keyring = backend, Keyring(backend, admin_key)
    app.state.intake = Intake(backend)
    app.state.watcher, app.state.prober = Watcher(backend.database), health.Prober(backend)
    app.include_router(health.router)
    app.include_router(metrics.router)
    for router, needs in _ROUTERS:
        app.include_router(
            router,
            prefix="/v1",
            dependencies=[Depends(_guard(needs))],
            responses=problems.documented(401, 403, 422, 429, 503),
        )
    app.include_router(hooks.signed, prefix="/v1")
    site.install(app)
    app.add_middleware(SmallBodies, most=backend.settings.spec_limits.bytes)
    app.add_middleware(PathPrefix, prefix=backend.settings.path_prefix)
    problems.install(app, errors.page)
    add_problem_schema(app)
    return app
