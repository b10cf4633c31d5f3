"""These tests run against a real llama.cpp server, when LLAMA_SERVER and GGUF name one and a model.

They are written for granite-4.0-350m. MODEL_DIR, the model's tokenizer files, is needed by a few.
"""

import contextlib
import os
import socket
import subprocess
import time
import urllib.request

import pytest


class LlamaServer:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = spare.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        command = [
            os.environ["LLAMA_SERVER"],
            "-m",
            os.environ["GGUF"],
            "--host",
            "127.0.0.1",
            "--port",
            str(port),
        ]
        self.process = subprocess.Popen(
            [*command, "-c", "4096", "-np", "1", "-t", "1"],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        deadline = time.monotonic() + 300
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), urllib.request.urlopen(self.url + "/health"):
                return
            time.sleep(0.1)
        self.close()
        raise RuntimeError("llama-server did not start")

    def close(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="session")
def llama():
    if not (os.environ.get("LLAMA_SERVER") and os.environ.get("GGUF")):
        pytest.skip("LLAMA_SERVER and GGUF are not set")
    with contextlib.closing(LlamaServer()) as server:
        yield server


@pytest.fixture
def second_llama(llama):
    """Another replica, which a test may kill with `close`."""
    with contextlib.closing(LlamaServer()) as server:
        yield server
