"""`modelkiln serve`: the API, with a worker beside it."""

from __future__ import annotations

import logging
import os
import signal
import socket
import subprocess
import threading
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import cast

import uvicorn
from fastapi import FastAPI

from app import logs, settings
from app.api import create_app
from app.cli import worker
from app.cli.errors import WrongCall
from app.keys import sessions
from app.keys.admin import admin_key, key_file
from app.keys.callers import operator
from app.settings import Settings
from app.storage.backend import Backend
from app.storage.tables import DEFAULT_POOL

log = logging.getLogger(__name__)

# A browser refuses the addresses that mean "every interface".
_BROWSABLE = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_CLOSE_STREAMS_AFTER_SECONDS = 2
_RESTART_AFTER_SECONDS = 2
_WORKER_GRACE_SECONDS = 15


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        cast("FastAPI", self.config.app).state.watcher.close()
        await super().shutdown(sockets)


def run(options: Namespace) -> int:
    loaded = settings.load(
        Settings,
        host=options.host,
        port=options.port,
        data_dir=options.data_dir,
        concurrency=options.concurrency,
    )
    logs.configure(as_json=options.json)
    # uvicorn raises the signal again once it has stopped; the worker must still be stopped then.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, _exit_quietly)
    with _private_files(), _listen(loaded) as listener, Backend(loaded) as backend:
        with backend.reserve.lent():
            backend.check_for_serving()
            key = admin_key(loaded)
            backend.announce(_url(_BROWSABLE.get(loaded.host, loaded.host), listener))
        backend.mind_the_disk()
        config = uvicorn.Config(
            create_app(backend, key),
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=_CLOSE_STREAMS_AFTER_SECONDS,
        )
        with nullcontext() if options.no_worker else _own_worker(loaded, as_json=options.json):
            _announce(backend, listener, key, as_json=options.json)
            _Server(config).run([listener])
    return 0


@contextmanager
def _private_files() -> Iterator[None]:
    before = os.umask(0o077)
    try:
        yield
    finally:
        os.umask(before)


def _exit_quietly(*_: object) -> None:
    raise SystemExit(0)


def _listen(loaded: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in loaded.host else socket.AF_INET
    try:
        listener = socket.create_server((loaded.host, loaded.port), family=family)
    except OSError as error:
        reason = (error.strerror or "").partition(" (while")[0]
        raise WrongCall(f"cannot listen on {loaded.host}:{loaded.port}: {reason}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def _url(host: str, listener: socket.socket) -> str:
    name = f"[{host}]" if ":" in host else host
    return f"http://{name}:{listener.getsockname()[1]}"


def _announce(backend: Backend, listener: socket.socket, key: str, *, as_json: bool) -> None:
    loaded = backend.settings
    url = _url(loaded.host, listener)
    log.info(
        "Listening on %s, with the data in %s.",
        url,
        loaded.data_dir,
        extra={"fields": {"url": url}},
    )
    if loaded.admin_key is None:
        log.info("The admin key is in %s.", key_file(loaded))
    if loaded.admin_key is None and not as_json:
        base = loaded.public_url or _url(_BROWSABLE.get(loaded.host, loaded.host), listener)
        link = sessions.link(backend.database, operator(key), base)
        log.info("Open the dashboard with this one-time link, within an hour: %s", link)
    else:  # such logs are collected, and read by people who are not the operator
        log.info("For a link that signs in to the dashboard, run: modelkiln login-link")


@contextmanager
def _own_worker(loaded: Settings, *, as_json: bool) -> Iterator[None]:
    command = [*worker.command(loaded, DEFAULT_POOL, as_json=as_json), "--with", str(os.getpid())]
    stop = threading.Event()
    thread = threading.Thread(target=_keep_running, args=(command, stop))
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _keep_running(command: list[str], stop: threading.Event) -> None:
    while not stop.is_set():
        with subprocess.Popen(command, env=worker.environment()) as process:
            while process.poll() is None and not stop.wait(0.2):
                pass
            process.terminate()
            try:
                process.wait(_WORKER_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
        if not stop.wait(_RESTART_AFTER_SECONDS):
            log.warning("The worker ended with status %d; starting another.", process.returncode)
