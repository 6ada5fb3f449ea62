"""/v1/uploads"""

from __future__ import annotations

from anyio import to_thread
from fastapi import APIRouter, Request, Response

from app.keys.gate import TheCaller, TheKeyring, check_again
from app.uploads import service
from app.uploads.schemas import Upload
from app.web.api_form import Form
from app.web.dependencies import TheBackend, Wait
from app.web.openapi import MODEL_FILE, multipart_body
from app.web.problems import documented, invalid

router = APIRouter(prefix="/uploads", tags=["uploads"])


@router.post(
    "",
    status_code=202,
    responses=documented(400, 413, 415, 503),
    openapi_extra=multipart_body({"model": MODEL_FILE}, required=["model"]),
)
async def create_upload(
    request: Request, response: Response, backend: TheBackend, caller: TheCaller
) -> Upload:
    """Stores a model without converting it. A worker then inspects it.

    Any number of jobs can then name its id as their `upload`.
    """
    await to_thread.run_sync(service.admit, backend, caller, caller.project)
    async with Form(backend, ["model"]).read(request) as form:
        if "model" not in form.files:
            raise invalid("model", "is required")
        model = form.files["model"]
        row = await to_thread.run_sync(service.create, backend, caller.project, model, caller)
    response.headers["Location"] = f"{backend.settings.path_prefix}/v1/uploads/{row.id}"
    return Upload.of(row)


@router.get("/{upload_id}", responses=documented(404))
async def get_upload(
    upload_id: str,
    backend: TheBackend,
    caller: TheCaller,
    keyring: TheKeyring,
    wait: Wait = 0,
) -> Upload:
    """Returns an upload, with its kind, signature and a suggested spec once it is inspected."""
    row = await service.wait_for_inspection(backend, upload_id, caller, wait)
    if wait:
        await check_again(keyring, caller)
    return Upload.of(row)


@router.delete("/{upload_id}", status_code=204, responses=documented(404, 409))
def delete_upload(upload_id: str, backend: TheBackend, caller: TheCaller) -> None:
    """Deletes an upload. One that a job still uses gets 409."""
    service.delete(backend, upload_id, caller)
