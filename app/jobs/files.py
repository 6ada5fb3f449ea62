"""A blob as a download, streamed from the store."""

from __future__ import annotations

import logging
import re
from urllib.parse import quote

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from app.storage.backend import Backend
from app.storage.stores import Missing
from app.web.problems import ApiError

log = logging.getLogger(__name__)

BINARY = "application/octet-stream"
_RANGE = re.compile(r"(\d{0,20})-(\d{0,20})", re.ASCII)


def reply(backend: Backend, request: Request, sha256: str, name: str) -> Response:
    etag = f'"{sha256}"'
    if etag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers={"ETag": etag})
    try:
        size = backend.blobs.size(sha256)
        wanted = request.headers.get("range")
        part = (
            _part(wanted, size)
            if wanted and request.headers.get("if-range", etag) == etag
            else None
        )
        start, end = part or (0, size)
        headers = {
            "ETag": etag,
            "Accept-Ranges": "bytes",
            "Content-Length": str(end - start),
            "Content-Disposition": f'attachment; filename="{quote(name)}"',
        }
        if part:
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        if request.method == "HEAD":
            return Response(None, 206 if part else 200, headers, BINARY)
        chunks = backend.blobs.read(sha256, size, part)
    except Missing:
        log.error("The store has lost or changed the blob %s.", sha256)
        raise ApiError(
            410, "The store has lost this file, or changed it. Run the job again."
        ) from None
    return StreamingResponse(chunks, 206 if part else 200, headers, BINARY)


def _part(header: str, size: int) -> tuple[int, int] | None:
    """None for several ranges at once, which HTTP lets us answer with the whole file."""
    unit, _, ranges = header.partition("=")
    if unit.strip().lower() == "bytes":
        if "," in ranges:
            return None
        if (found := _RANGE.fullmatch(ranges.strip())) and any(found.groups()):
            first, last = found.groups()
            start = int(first) if first else max(size - int(last), 0)
            end = min(int(last) + 1, size) if first and last else size
            if start < end:
                return start, end
    headers = {"Content-Range": f"bytes */{size}"}
    raise ApiError(416, f"The range is not within the {size} bytes.", headers=headers)
