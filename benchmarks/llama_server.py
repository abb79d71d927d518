"""llama.cpp's OpenAI-compatible server on loopback, with a small real model."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from benchmarks.serving import find_free_port, wait_for_server
from benchmarks.to_gguf import convert_to_gguf
from tests.pretrained_models import SMOL_LM

PROGRAM = os.environ.get("LLAMA_SERVER") or shutil.which("llama-server")
MODEL = "smol"
_CONTEXT_TOKENS_PER_SLOT = 1_024  # bounds one prompt with its response


@contextmanager
def run_llama_server(slots, threads):
    """Start a server for `slots` concurrent requests, and yield its base URL."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_path = Path(temporary_directory, f"{MODEL}.gguf")
        convert_to_gguf(SMOL_LM, model_path)
        port = find_free_port()
        context_tokens = _CONTEXT_TOKENS_PER_SLOT * slots
        options = f"--host 127.0.0.1 --port {port} -np {slots} -c {context_tokens} -t {threads} --offline".split()
        with subprocess.Popen([PROGRAM, "-m", model_path, *options], stderr=subprocess.DEVNULL) as process:
            try:
                wait_for_server(process, f"http://127.0.0.1:{port}/health")
                yield f"http://127.0.0.1:{port}/v1"
            finally:
                process.kill()
