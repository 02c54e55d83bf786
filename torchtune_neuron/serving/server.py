"""Runs the HTTP server beside the sampler."""

import socket
import threading
from functools import partial

import uvicorn

from torchtune_neuron.generation.answering import sampler_for
from torchtune_neuron.generation.loading import LoadedModel
from torchtune_neuron.serving.app import App
from torchtune_neuron.serving.preparing import Preparer
from torchtune_neuron.serving.scheduler import Scheduler

_GRACE_SECONDS = 2  # for clients to read their last message


class Server:
    def __init__(self, loaded: LoadedModel, preparer: Preparer, key: str | None, max_requests: int) -> None:
        preparer.probe_reasoning(partial(sampler_for, loaded))
        self._scheduler = Scheduler(partial(sampler_for, loaded))
        self._http = _Http(App(preparer, self._scheduler, key, max_requests))

    def run(self, listener: socket.socket) -> None:
        """Serves until `stop` is called or an exception such as KeyboardInterrupt arrives.

        The sampler stays on this thread, since the device and torch's settings were chosen for it.
        """
        thread = threading.Thread(target=self._serve_http, args=(listener,), name="http", daemon=True)
        thread.start()
        try:
            self._scheduler.run()
        finally:
            self._http.should_exit = True
            thread.join()

    def stop(self) -> None:
        self._scheduler.stop()

    def _serve_http(self, listener: socket.socket) -> None:
        try:
            self._http.run([listener])
        finally:
            self.stop()


class _Http(uvicorn.Server):
    def __init__(self, app: App) -> None:
        # There is no access log, since a client may put its key in a URL.
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        super().__init__(config)
        self._app = app

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._app.completions.close()
        await super().shutdown(sockets)
