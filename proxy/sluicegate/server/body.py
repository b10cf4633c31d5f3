"""Reads a request's body, within the limits that keep one request from holding up the others."""

import asyncio
import io
import zlib
from collections.abc import Iterator
from compression import zstd

from aiohttp import web

from sluicegate.core.errors import ApiError, too_large
from sluicegate.core.memory import STEP_BYTES, steps
from sluicegate.core.settings import Settings
from sluicegate.core.work import LARGE_REQUEST_BYTES, checkpoint, compute

from .admission import Ticket

_EITHER_HEADER = 32
_BLOCK_BYTES = 1 << 22
_PACKED_STEP_BYTES = 1 << 10  # which deflate can make a thousand times as large


async def read_body(request: web.Request, settings: Settings, ticket: Ticket) -> bytes:
    """It returns when it is this request's turn to be worked on."""
    limit = settings.max_body_bytes
    _check_size(request.content_length or 0, limit)
    try:
        body = await _received(request, settings, ticket)
    except TimeoutError:
        raise ApiError(
            "the request's body did not arrive in time", status=408, code="request_timeout"
        ) from None
    except web.RequestPayloadError:
        raise ApiError("the request's body cannot be decoded", code="invalid_body") from None
    await ticket.admission.turns.take()
    if (encoding := request.headers.get("Content-Encoding", "identity").lower()) != "identity":
        body = await compute(len(body), _unpacked, body, encoding, limit)
        ticket.admission.claim_body(ticket, len(body))
    return body


def fingerprint_of(body: bytes) -> int:
    """By which the pool knows a request again when its client retries."""
    return hash(body if len(body) <= STEP_BYTES else tuple(map(hash, steps(body))))


async def _received(request: web.Request, settings: Settings, ticket: Ticket) -> bytes:
    """`request.read()` would keep the body for as long as its connection then stays idle."""
    body, content = _Growing(settings.max_body_bytes), request.content
    is_large = (request.content_length or 0) > LARGE_REQUEST_BYTES
    while not content.at_eof():
        if is_large or body.size > LARGE_REQUEST_BYTES:  # or many uploads would fill each turn of the loop
            await ticket.admission.turns.take()
        if not (piece := content.read_nowait()):
            async with asyncio.timeout(settings.idle_timeout):
                piece = await content.readany()
        body.add(piece)
        ticket.admission.claim_body(ticket, body.size)
    return await compute(body.size, body.whole) if body.size > _BLOCK_BYTES else body.whole()


class _Growing:
    """A body, in blocks. Other threads run while those are joined, but not while one buffer is moved."""

    def __init__(self, limit: int) -> None:
        self.size, self._limit = 0, limit
        self._blocks = [io.BytesIO()]

    def add(self, piece: bytes) -> None:
        self.size += len(piece)
        _check_size(self.size, self._limit)
        if self._blocks[-1].tell() > _BLOCK_BYTES:
            self._blocks.append(io.BytesIO())
        self._blocks[-1].write(piece)

    def whole(self) -> bytes:
        return b"".join(map(io.BytesIO.getvalue, self._blocks))


def _unpacked(body: bytes, encoding: str, limit: int) -> bytes:
    """aiohttp would do this on the event loop, and go on to the end of a body that has been refused."""
    if encoding not in ("gzip", "deflate", "zstd"):
        problem = "Content-Encoding can be gzip, deflate or zstd"
        raise ApiError(problem, status=415, code="unsupported_encoding")
    unpacked = _Growing(limit)
    try:
        for piece in _from_zstd(body) if encoding == "zstd" else _inflated(body):
            checkpoint()
            unpacked.add(piece)
    except zlib.error, zstd.ZstdError, EOFError:
        raise ApiError("the request's body cannot be unpacked", code="invalid_body") from None
    return unpacked.whole()


def _from_zstd(body: bytes) -> Iterator[bytes]:
    with zstd.ZstdFile(_Paced(body)) as file:
        while piece := file.read(STEP_BYTES):
            yield piece


class _Paced(io.BytesIO):
    """A body may be a million frames that hold nothing."""

    def read(self, size: int | None = -1, /) -> bytes:
        checkpoint()
        return super().read(_PACKED_STEP_BYTES)


def _inflated(body: bytes) -> Iterator[bytes]:
    inflater, packed = zlib.decompressobj(zlib.MAX_WBITS | _EITHER_HEADER), _Paced(body)
    while not inflater.eof:
        if not (piece := packed.read()):
            raise EOFError
        yield inflater.decompress(piece)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise too_large(f"the request is larger than {limit} bytes")
