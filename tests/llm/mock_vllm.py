"""A mock of the `vllm` package, for injecting faults into the engine process where vLLM is not installed.

`install_mock_vllm` puts it on `sys.path`. Each engine appends its pid to the file $MOCK_VLLM_PIDS.
$MOCK_VLLM_FAULT selects a fault: "start" fails the start; the others occur after two responses from one engine.
"""

import json
import os
import signal
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil

RESPONSE = {"phrase": "is capital of", "inverse": "has capital", "answers": ["Spain"], "description": "a country"}
_MODULES = {
    "vllm/__init__.py": "from tests.llm.mock_vllm import MockLlm as LLM",
    "vllm/sampling_params.py": (
        "SamplingParams = StructuredOutputsParams = dict\nclass RequestOutputKind:\n    FINAL_ONLY = 2"
    ),
    "xgrammar.py": "class Grammar:\n    from_json_schema = lambda schema, **options: schema",
    "vllm-0.dist-info/METADATA": "Name: vllm\nVersion: 0+cpu",
}


def install_mock_vllm(directory, monkeypatch):
    """Return the path of the file that lists the engines' pids."""
    for name, source in _MODULES.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(source)
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setenv("MOCK_VLLM_PIDS", str(pid_file := directory / "pids.txt"))
    pid_file.touch()
    return pid_file


def list_running_engines(pid_file):
    pids = set(map(int, pid_file.read_text().split()))
    return [p for p in psutil.process_iter(["status"]) if p.pid in pids and p.info["status"] != psutil.STATUS_ZOMBIE]


class MockLlm:
    def __init__(self, model, **arguments):
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer

        pid_file, self._fault = Path(os.environ["MOCK_VLLM_PIDS"]), os.environ.get("MOCK_VLLM_FAULT")
        if self._fault == "start" or list_running_engines(pid_file):
            raise ValueError("not enough free GPU memory")
        with pid_file.open("a") as file:
            print(os.getpid(), file=file)
        tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json", local_files_only=True))
        self._completion = SimpleNamespace(token_ids=tokenizer.encode(json.dumps(RESPONSE)).ids, finish_reason="stop")
        self.llm_engine, self._request_ids, self._response_count = self, [], 0

    def has_unfinished_requests(self):
        return bool(self._request_ids)

    def add_request(self, request_id, prompt, sampling_params):
        self._request_ids.append(request_id)

    def step(self):
        if self._response_count == 2:
            if self._fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if self._fault == "raise":
                raise RuntimeError("CUDA out of memory")
            if self._fault == "block":
                threading.Event().wait()
        self._response_count += 1
        return [SimpleNamespace(request_id=self._request_ids.pop(0), finished=True, outputs=[self._completion])]
