"""The HTTP application."""

from __future__ import annotations

import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request
from starlette.types import Lifespan

from app.callbacks import endpoints as callbacks
from app.callbacks.schemas import CallbackBody
from app.dashboard import errors, site
from app.histories import endpoints as histories
from app.hooks import endpoints as hooks
from app.hooks.intake import Intake
from app.jobs import endpoints as jobs
from app.jobs import outputs
from app.jobs.schemas import EventData
from app.jobs.watcher import Watcher
from app.keys import endpoints as keys
from app.keys.gate import Needs, TheCaller
from app.keys.keyring import Keyring
from app.metrics import endpoints as metrics
from app.pools import endpoints as pools
from app.reports import endpoints as reports
from app.senders.standard import StandardDelivery
from app.storage.backend import Backend
from app.upkeep import retention, sweeper
from app.uploads import endpoints as uploads
from app.web import health, problems
from app.web.bodies import SmallBodies
from app.web.openapi import add_schemas
from app.web.prefix import PathPrefix

_OF_JOBS = (jobs, outputs, histories, uploads, reports)
_ROUTERS = (
    *((feature.router, Needs("read", "submit")) for feature in _OF_JOBS),
    *((feature.router, Needs("read", "admin")) for feature in (hooks, callbacks, pools)),
    (keys.router, Needs("admin", "admin")),
)
_DESCRIPTION = (
    "Every `/v1` route needs the header `Authorization: Bearer KEY`, except a hook's own URL. A "
    "key belongs to one project, and whatever belongs to another project gets 404. Its role is "
    "`read`, `submit` or `admin`, and each role may also do what those before it may. The "
    "operator's key spans all projects, and submits to the project `default`."
)
_TAGS = {
    "jobs": "A job converts one model. Any route but a `GET` needs the role `submit`.",
    "uploads": "An upload is a stored model. Any route but a `GET` needs the role `submit`.",
    "reports": "A report says how a job ended, with a code for each failure and warning.",
    "workers": "Workers run the jobs of their pool. Every key sees all the workers.",
    "keys": "These routes need the role `admin`.",
    "hooks": "A hook is a URL at which another system announces models, and each call of it is a "
    "delivery. Managing them needs the role `admin`, and any key may read them.",
    "callbacks": "A callback tells your server that a job has ended. A job's spec or a "
    "subscription asks for it. Any route but a `GET` needs the role `admin`.",
    "health": "These routes need no key, and their replies name no project.",
}
_OTHER_BODIES = (problems.Problem, EventData, StandardDelivery, CallbackBody)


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

    app = _with_routes(sweeping)
    app.state.backend, app.state.keyring = backend, Keyring(backend, admin_key)
    app.state.intake = Intake(backend)
    app.state.watcher, app.state.prober = Watcher(backend.database), health.Prober(backend)
    site.install(app)
    app.add_middleware(SmallBodies, most=backend.settings.spec_limits.bytes)
    app.add_middleware(PathPrefix, prefix=backend.settings.path_prefix)
    problems.install(app, errors.page)
    add_schemas(app, *_OTHER_BODIES)
    return app


def openapi_document() -> dict[str, Any]:
    """Gives what `/openapi.json` serves, without opening any server."""
    add_schemas(app := _with_routes(), *_OTHER_BODIES)
    return app.openapi()


def _with_routes(lifespan: Lifespan[FastAPI] | None = None) -> FastAPI:
    app = FastAPI(
        title="modelkiln",
        summary="Turns PyTorch models into verified ONNX files and TensorRT engines.",
        description=_DESCRIPTION,
        version=version("modelkiln"),
        openapi_tags=[{"name": name, "description": text} for name, text in _TAGS.items()],
        lifespan=lifespan,
        # FastAPI's own documentation pages load their scripts from another host; we serve ours.
        docs_url=None,
        redoc_url=None,
        separate_input_output_schemas=False,
        generate_unique_id_function=lambda route: route.name,
    )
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
    return app
