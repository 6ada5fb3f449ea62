"""Sends a model to a modelkiln service, and downloads the results.

The package `modelkiln_client` needs Python 3.8 or later and httpx. It imports torch only when you
give it a module.

    result = modelkiln_client.convert(model, example_batch, out="out")
    print(result.engine, result.engine_executed)

Every function takes the service's address as `url` and a key as `key`. They default to the
environment variables `MODELKILN_URL`, and `MODELKILN_KEY` or else `MODELKILN_ADMIN_KEY`. Wherever a
function takes a `job`, you can pass a `Job` or its id.

A wrong call raises `ValueError`, `TypeError` or `OSError`, and a full disk raises `DiskFull`. Every
other error is a `ModelkilnError`.
"""

from modelkiln_client.client import Client
from modelkiln_client.errors import (
    ApiError,
    BadDownload,
    ConversionFailed,
    DiskFull,
    InTheWay,
    ModelkilnError,
    SaveFailed,
    Unavailable,
    WaitTimedOut,
)
from modelkiln_client.shortcuts import convert, download, events, submit, wait
from modelkiln_client.values import Artifact, Event, Job, Result, Transfer

__all__ = [
    "ApiError",
    "Artifact",
    "BadDownload",
    "Client",
    "ConversionFailed",
    "DiskFull",
    "Event",
    "InTheWay",
    "Job",
    "ModelkilnError",
    "Result",
    "SaveFailed",
    "Transfer",
    "Unavailable",
    "WaitTimedOut",
    "convert",
    "download",
    "events",
    "submit",
    "wait",
]
