"""Serve a model to your own application, with OpenAI's chat completions API."""

import argparse
import os
import signal
import sys
from importlib.util import find_spec

from torchtune_neuron.cli.arguments import add_model, number
from torchtune_neuron.utils.console import log
from torchtune_neuron.utils.errors import UserError

_PACKAGES = ("llguidance", "pydantic", "starlette", "uvicorn")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--port", type=number(int, 0, 65535), default=8000, help="0 takes a free one (default: 8000)")
    parser.add_argument("--host", default="127.0.0.1", help="any but a loopback address needs an API key")
    parser.add_argument("--api-key", help="the key that clients must send (default: the variable TUNE_API_KEY)")
    parser.add_argument("--name", help="the model's name in requests (default: the model argument, as typed)")
    parser.add_argument(
        "--max-new-tokens", type=number(int, 1), default=2048, help="for a request that sets no limit (default: 2048)"
    )
    parser.add_argument(
        "--max-requests", type=number(int, 1), default=128, help="running or waiting; more are refused (default: 128)"
    )


def run(arguments: argparse.Namespace) -> None:
    from torchtune_neuron.exporting.opening import open_model

    if missing := [name for name in _PACKAGES if not find_spec(name)]:
        raise UserError(f"tune serve needs {missing[0]}, which is in the extra `serve`: pip install '.[serve]'")
    from torchtune_neuron.serving.access import KEY_VARIABLE, listen

    key = (os.environ.get(KEY_VARIABLE) or None) if arguments.api_key is None else arguments.api_key
    with listen(arguments.host, arguments.port, key) as listener:
        from torchtune_neuron.serving.preparing import Preparer
        from torchtune_neuron.serving.server import Server

        saved = open_model(arguments.model, arguments.base_model)
        preparer = Preparer(saved, arguments.name or arguments.model, arguments.max_new_tokens)
        loaded = saved.load(arguments.device, arguments.dtype, images=True)
        server = Server(loaded, preparer, key, arguments.max_requests)
        host, port = listener.getsockname()[:2]
        signal.signal(signal.SIGTERM, _stop)
        log.info(
            f"Serving {preparer.name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1. Ctrl-C stops it."
        )
        server.run(listener)


def _stop(number: int, frame: object) -> None:
    sys.exit(128 + number)
