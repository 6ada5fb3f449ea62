"""TensorRT's messages, in the stage's log."""

from __future__ import annotations

import logging
from functools import cache
from typing import Any

from modelkiln.targets.tensorrt.flavour import Flavour

log = logging.getLogger(__name__)


@cache
def logger_for(flavour: Flavour) -> Any:
    """TensorRT keeps the first logger that it is given, so there is one for the process."""
    api = flavour.api

    class Logger(api.ILogger):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            api.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(api.ILogger.Severity.ERROR):
                self.errors.append(message)
            if int(severity) <= int(api.ILogger.Severity.INFO):
                log.info("[TensorRT %s] %s", severity.name.lower(), message)

    logger = Logger()
    if hasattr(api, "init_libnvinfer_plugins"):
        api.init_libnvinfer_plugins(logger, "")
    return logger
