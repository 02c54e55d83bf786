"""Third-party programs from conda-forge, and servers that a test starts on loopback."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from functools import partial

import pytest

from tests.support import installs


def needs(program):
    is_here = shutil.which(program) or program in installs.promised()
    return pytest.mark.skipif(not is_here, reason=f"{program} is not on the PATH")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def call(url, body=None):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
        return json.loads(response.read() or "null")


@contextmanager
def serving(command, is_ready, log, **options):
    with (
        open(log, "ab") as output,
        subprocess.Popen(map(str, command), stdout=output, stderr=output, **options) as server,
    ):
        try:
            for _ in range(1200):
                assert server.poll() is None, log.read_text(errors="replace")[-1500:]
                try:
                    is_ready()
                    break
                except OSError:
                    time.sleep(0.05)
            yield server
        finally:
            server.kill()


@contextmanager
def llama_server(file, *options, context=1024):
    """Yields a function that posts to the server. Its KV cache is fp32, so that only the file decides the answers."""
    port = free_port()
    command = ["llama-server", "-m", file, "--host", "127.0.0.1", "--port", port, "--jinja", "-c", context, "-np", 1]
    command += ["-t", 1, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup", "--fit", "off", *options]
    with serving(command, lambda: call(f"http://127.0.0.1:{port}/health"), file.with_suffix(".log")):
        yield lambda path, **body: call(f"http://127.0.0.1:{port}/{path}", body)


@contextmanager
def ollama_server(folder):
    """Yields a function that creates a model from a Modelfile, and returns a function that prompts that model."""
    host = f"127.0.0.1:{free_port()}"
    variables = os.environ | {"HOME": str(folder), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}

    def ask(options=(), **body):
        options = {"num_thread": 1, **dict(options)}
        return call(f"http://{host}/api/chat", {"model": "mine", "stream": False, "options": options, **body})

    @contextmanager
    def created(modelfile):
        command = ["ollama", "create", "mine", "-f", modelfile]
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-500:]
        try:
            yield ask
        finally:
            ask(messages=[], keep_alive=0)

    is_ready = partial(call, f"http://{host}/api/version")
    with serving(["ollama", "serve"], is_ready, folder / "log", env=variables) as server:
        try:
            yield created
        finally:  # if it were killed, the process that runs its model would live on
            server.terminate()
            server.wait(30)
