"""Runs llama.cpp's server as a peer, on a socket in a temporary folder."""

import atexit
import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

MAX_SLOTS = 256  # llama.cpp's limit on the sequences in a batch


class LlamaServer:
    """A server with a slot for each sequence. It ends with this process."""

    def __init__(self, command: list[str], model: str, threads: int, sequences: int, length: int) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._socket, slots = f"{self._folder.name}/llama.sock", min(sequences, MAX_SLOTS)
        options = {"--model": model, "--host": self._socket, "--threads": threads, "--parallel": slots}
        options |= {"--ctx-size": slots * length, "--cache-ram": 0, "--threads-http": 2}
        # Without a unified KV cache, a batch is split wherever a slot between two others has finished.
        words = [*(str(each) for pair in options.items() for each in pair), "--kv-unified"]
        self._process = subprocess.Popen([command[0], *words, *command[1:]], stdin=subprocess.DEVNULL)
        atexit.register(self._process.kill)
        while self._process.poll() is None:
            with suppress(OSError):
                if self._request("GET", "/health")[0] == 200:
                    return
            time.sleep(0.2)
        sys.exit(f"{command[0]} ended with status {self._process.returncode}")

    def complete(self, prompts: list[list[int]], **settings: Any) -> list[list[int]]:
        """Send all prompts in one request, and return the tokens of each completion."""
        body = {"prompt": prompts, "return_tokens": True, "response_fields": ["tokens"], **settings}
        status, answer = self._request("POST", "/completion", json.dumps(body))
        if status != 200:
            sys.exit(f"llama.cpp answered {answer}")
        return [each["tokens"] for each in (answer if isinstance(answer, list) else [answer])]

    def cpu_time(self) -> float:
        """Return the seconds that the server's threads have run for."""
        user, system = Path(f"/proc/{self._process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def _request(self, method: str, path: str, body: str | None = None) -> tuple[int, Any]:
        connection = http.client.HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.connect(self._socket)
            connection.request(method, path, body)
            response = connection.getresponse()
            return response.status, json.load(response)
