"""The service's own log, as plain lines or as JSON."""

from __future__ import annotations

import json
import logging
from datetime import UTC, datetime


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return json.dumps(fields)


def about(kind: str, row_id: str) -> dict[str, object]:
    """A record's `extra`, which gives its JSON line a field such as `job`."""
    return {"fields": {kind: row_id}}


def job(job_id: str, message: str) -> None:
    logging.getLogger("app").info("job %s: %s", job_id, message, extra=about("job", job_id))


def configure(*, as_json: bool) -> None:
    handler = logging.StreamHandler()
    plain = logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S")
    handler.setFormatter(_JsonLines() if as_json else plain)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for ours in ("app", "workers"):
        logging.getLogger(ours).setLevel(logging.INFO)
