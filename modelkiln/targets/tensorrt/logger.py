"""TensorRT's messages, in the stage's log."""

from __future__ import annotations

import logging
from functools import cache
from typing import Any

from modelkiln.targets.tensorrt import messages
from modelkiln.targets.tensorrt.flavour import Flavour

log = logging.getLogger(__name__)


@cache
def logger_for(flavour: Flavour) -> Any:
    """TensorRT keeps the first logger that it is given, so there is one for the process."""
    api = flavour.api
    warning, info = int(api.ILogger.Severity.WARNING), int(api.ILogger.Severity.INFO)

    class Logger(api.ILogger):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            api.ILogger.__init__(self)
            self.errors: list[str] = []
            """What may explain a failure. A caller clears it before the call that may fail."""

        def log(self, severity: Any, message: str) -> None:
            level = int(severity)
            if level < warning or (level == warning and messages.may_explain(message)):
                self.errors.append(message)
            elif messages.begins_a_layer(message):
                self.errors.clear()
            if level <= info:
                log.info("[TensorRT %s] %s", severity.name.lower(), message)

    logger = Logger()
    if hasattr(api, "init_libnvinfer_plugins"):
        api.init_libnvinfer_plugins(logger, "")
    return logger
