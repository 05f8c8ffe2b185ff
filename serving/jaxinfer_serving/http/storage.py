"""The routes of files and batches."""

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import Annotated, Literal

from pydantic import BaseModel, Field
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import FileResponse, Response

from jaxinfer.errors import InvalidRequest
from jaxinfer_serving.batch.manager import BatchManager, NewBatch
from jaxinfer_serving.batch.store import Batch, File, Store
from jaxinfer_serving.http.messages import json_response, limited, read_json
from jaxinfer_serving.wire.codec import validate
from jaxinfer_serving.wire.errors import StatusError

MAX_UPLOAD_BYTES = 200_000_000
FORM_BYTES = 2**16  # allowed for what surrounds the file


class FileQuery(BaseModel, frozen=True):
    after: str | None = None
    limit: Annotated[int, Field(ge=1, le=10_000)] = 10_000
    order: Literal["asc", "desc"] = "desc"
    purpose: str | None = None


class BatchQuery(BaseModel, frozen=True):
    after: str | None = None
    limit: Annotated[int, Field(ge=1, le=100)] = 20


class StorageRoutes:
    def __init__(self, store: Store, batches: BatchManager) -> None:
        self._store, self._batches = store, batches

    async def upload(self, request: Request) -> Response:
        """Store a JSONL file of requests."""
        complaint = f"the upload is over the limit of {MAX_UPLOAD_BYTES // 10**6} MB; split the file"
        request = limited(request, MAX_UPLOAD_BYTES + FORM_BYTES, complaint)
        async with request.form(max_files=1, max_fields=16) as form:
            upload, purpose = form.get("file"), form.get("purpose")
            if not isinstance(upload, UploadFile):
                raise InvalidRequest("file is required; send it as a file in multipart/form-data", "file")
            if purpose != "batch":
                raise InvalidRequest(f"purpose must be 'batch', not {purpose!r:.80}", "purpose")
            if (upload.size or 0) > MAX_UPLOAD_BYTES:
                raise StatusError(413, complaint)
            chunks = iter(partial(upload.file.read, 2**20), b"")
            return json_response(await asyncio.to_thread(self._store.add_file, chunks, upload.filename or "", "batch"))

    async def files(self, request: Request) -> Response:
        """List files."""
        query = validate(FileQuery, dict(request.query_params))
        files = [file for file in list(self._store.files.values()) if query.purpose in (None, file.purpose)]
        return _page(files, query.after, query.limit, newest_first=query.order == "desc")

    async def file(self, request: Request) -> Response:
        """Describe a file."""
        return json_response(self._store.file(request.path_params["id"]))

    async def content(self, request: Request) -> Response:
        """Download a file."""
        path = self._store.content(self._store.file(request.path_params["id"]))
        return FileResponse(path, media_type="application/octet-stream")

    async def delete_file(self, request: Request) -> Response:
        """Delete a file that no unfinished batch reads."""
        file = self._store.file(request.path_params["id"])
        self._store.delete_file(file)
        return json_response({"id": file.id, "object": "file", "deleted": True})

    async def create_batch(self, request: Request) -> Response:
        """Start answering a file's requests in the background."""
        return json_response(self._batches.create(validate(NewBatch, await read_json(request))))

    async def batches(self, request: Request) -> Response:
        """List batches."""
        query = validate(BatchQuery, dict(request.query_params))
        return _page(self._store.batches.values(), query.after, query.limit, newest_first=True)

    async def batch(self, request: Request) -> Response:
        """Describe a batch and its progress."""
        return json_response(self._store.batch(request.path_params["id"]))

    async def cancel_batch(self, request: Request) -> Response:
        """Stop a batch, keeping its finished results."""
        return json_response(self._batches.cancel(request.path_params["id"]))


def _page(records: Iterable[File | Batch], after: str | None, limit: int, newest_first: bool) -> Response:
    ordered = sorted(records, key=lambda record: record.id, reverse=newest_first)
    rest = [record for record in ordered if not after or (record.id < after if newest_first else record.id > after)]
    data = [record.model_dump() for record in rest[:limit]]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    page = {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(rest) > limit}
    return json_response(page)
