"""The HTTP routes."""

import asyncio
import json
import time
import traceback
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from torchtune_neuron.serving import limits
from torchtune_neuron.serving.access import require_access
from torchtune_neuron.serving.completion import ChatCompletion
from torchtune_neuron.serving.preparing import Preparer
from torchtune_neuron.serving.refusal import Refusal
from torchtune_neuron.serving.scheduler import Scheduler
from torchtune_neuron.utils.console import log

_PREPARING_THREADS = 4  # each may hold a decoded image
_STOPPING = "The server is shutting down."


class App:
    """An ASGI application."""

    def __init__(self, preparer: Preparer, scheduler: Scheduler, key: str | None, max_requests: int) -> None:
        self._preparer, self._key = preparer, key
        self._card = {"id": preparer.name, "object": "model", "created": int(time.time()), "owned_by": "user"}
        self.completions = _Completions(preparer, scheduler, max_requests)
        routes = [
            Route("/v1/models", self._list_models),
            Route("/v1/models/{name:path}", self._get_model),
            Route("/v1/chat/completions", self.completions, methods=["POST"]),
        ]
        self._routes = Starlette(routes=routes, exception_handlers={HTTPException: _no_route})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            require_access(Request(scope).headers, self._key)
        except Refusal as refusal:
            return await _refusing(refusal)(scope, receive, send)
        await self._routes(scope, receive, send)

    async def _list_models(self, request: Request) -> Response:
        return _json_response({"object": "list", "data": [self._card]})

    async def _get_model(self, request: Request) -> Response:
        if request.path_params["name"] == self._preparer.name:
            return _json_response(self._card)
        return _refusing(Refusal(f"The model here is {self._preparer.name}.", status=404, code="model_not_found"))


class _Completions:
    """The route for chat completions. A request holds a place from its first byte until its client is done."""

    def __init__(self, preparer: Preparer, scheduler: Scheduler, max_requests: int) -> None:
        self._preparer, self._scheduler, self._max_requests = preparer, scheduler, max_requests
        self._open: set[asyncio.Task[None]] = set()
        self._is_closing = False
        self._threads = ThreadPoolExecutor(_PREPARING_THREADS)

    def close(self) -> None:
        """Ends every open request with an error."""
        self._is_closing = True
        for task in self._open:
            task.cancel()
        self._threads.shutdown(wait=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._is_closing:
            return await _refusing(Refusal(_STOPPING, status=503))(scope, receive, send)
        if len(self._open) >= self._max_requests:
            message = f"The server has reached its limit of {self._max_requests} open requests. Try again shortly."
            return await _refusing(Refusal(message, status=429, code="rate_limit_exceeded"))(scope, receive, send)
        self._open.add(task := asyncio.create_task(self._respond(Request(scope, receive), send)))
        task.add_done_callback(self._open.discard)
        await asyncio.wait([task])

    async def _respond(self, request: Request, send: Send) -> None:
        leaving = stream = None
        try:
            body = await _body_of(request)
            leaving = asyncio.create_task(_cancel_on_disconnect(request.receive, asyncio.current_task()))
            prepared = await asyncio.wrap_future(self._threads.submit(self._preparer.prepare, body))
            del body
            with ChatCompletion(prepared, self._scheduler, self._preparer.name) as completion:
                if prepared.reading.request.stream:
                    chunks = completion.chunks()
                    events = self._events(await anext(chunks), chunks)  # an early failure still gets its status
                    stream = StreamingResponse(events, 200, {"cache-control": "no-cache"}, "text/event-stream")
                    return await stream.stream_response(send)
                response = _json_response(await completion.whole())
        except (Exception, asyncio.CancelledError) as error:
            response = _refusing(_refusal_for(error))  # uvicorn drops it if the client has left
            if stream:
                return
        finally:
            if leaving:
                leaving.cancel()
        await response(request.scope, request.receive, send)

    async def _events(self, first: list[Any], others: AsyncIterator[list[Any]]) -> AsyncIterator[str]:
        yield "".join(map(_event, first))
        try:
            async for chunks in others:
                yield "".join(map(_event, chunks))
        except (Exception, asyncio.CancelledError) as error:
            yield _event(_refusal_for(error).body)
        else:
            yield "data: [DONE]\n\n"


async def _body_of(request: Request) -> bytes:
    too_large = Refusal(f"The body is larger than the limit of {limits.BODY_BYTES >> 20} MiB.", status=413)
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for chunk in request.stream():
                if len(body) + len(chunk) > limits.BODY_BYTES:
                    raise too_large
                body += chunk
    except (TimeoutError, ClientDisconnect):
        raise Refusal(f"The body did not arrive within {limits.BODY_SECONDS} seconds.", status=408) from None
    return bytes(body)


async def _cancel_on_disconnect(receive: Receive, task: asyncio.Task[Any] | None) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    if task:
        task.cancel()


def _refusal_for(error: BaseException) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, asyncio.CancelledError):
        return Refusal(_STOPPING, status=503)
    log.warning("A request failed:\n" + "".join(traceback.format_exception(error)))
    return Refusal("The request failed. The server's log has the cause.", status=500)


async def _no_route(request: Request, error: Any) -> Response:
    message = "This server has only GET /v1/models and POST /v1/chat/completions. A client's base URL ends in /v1."
    return _refusing(Refusal(message, status=error.status_code))


def _refusing(refusal: Refusal) -> Response:
    headers = {429: {"retry-after": "1"}, 401: {"www-authenticate": "Bearer"}}.get(refusal.status)
    return _json_response(refusal.body, refusal.status, headers)


def _json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    # Starlette's own does not escape non-ASCII, and so fails on a lone surrogate, which a call's JSON can spell.
    return Response(json.dumps(content), status, headers, "application/json")


def _event(content: Any) -> str:
    return f"data: {json.dumps(content)}\n\n"
