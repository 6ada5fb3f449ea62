"""Sends a model to a modelkiln service, and fetches what it makes of it."""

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
