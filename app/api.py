"""The HTTP application."""

from __future__ import annotations

import os
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Literal

from fastapi import APIRouter, Depends, FastAPI
from pydantic import BaseModel
from sqlalchemy import select

from app import problems, sweeper
from app.backend import Backend
from app.callbacks import endpoints as callbacks
from app.dashboard import site
from app.dependencies import TheBackend
from app.hooks import endpoints as hooks
from app.hooks.receiving import Intake
from app.jobs import endpoints as jobs
from app.jobs import outputs
from app.keys.callers import Keyring, authenticate, operator
from app.openapi import add_problem_schema
from app.reports import endpoints as reports
from app.tables import Project
from app.uploads import endpoints as uploads

health = APIRouter(tags=["health"])


class Health(BaseModel):
    status: Literal["ok"] = "ok"


@health.get("/healthz")
async def get_health() -> Health:
    """200 while the process is up."""
    return Health()


@health.get("/readyz", responses=problems.documented(503))
def get_readiness(backend: TheBackend) -> Health:
    """200 when a job would be accepted. It need not have a worker yet."""
    with backend.database.reading() as session:
        session.execute(select(Project).limit(1))
    if not os.access(backend.scratch.path, os.W_OK):
        raise problems.ApiError(503, "The data directory cannot be written.")
    return Health()


def create_app(backend: Backend, admin_key: str) -> FastAPI:
    @asynccontextmanager
    async def sweeping(_: FastAPI) -> AsyncIterator[None]:
        stop = threading.Event()
        thread = threading.Thread(target=sweeper.sweep_until, args=(stop, backend), daemon=True)
        thread.start()
        yield
        stop.set()
        thread.join()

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
    app.state.backend, app.state.keyring = backend, Keyring(operator(admin_key))
    app.state.intake = Intake(backend)
    app.include_router(health)
    for feature in (jobs, outputs, uploads, reports, hooks, callbacks):
        app.include_router(
            feature.router,
            prefix="/v1",
            dependencies=[Depends(authenticate)],
            responses=problems.documented(401, 422),
        )
    app.include_router(hooks.signed, prefix="/v1")
    site.install(app)
    problems.install(app, site.error_page)
    add_problem_schema(app)
    return app
