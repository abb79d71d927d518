"""A vLLM engine in a child process. Its GPUs, for tensor parallelism, are those that this process was given.

vLLM's own engine process is disabled: it outlives a killed parent, and its client waits forever if it is killed.
"""

import json
import os
import uuid
from collections import deque
from collections.abc import Iterator
from importlib.metadata import distributions
from importlib.util import find_spec
from typing import Any, ClassVar

from kgc_ray.errors import LlmError
from kgc_ray.llm.backend import PROMPT_TOO_LONG_ERROR, TRUNCATED_ERROR, Request, Response
from kgc_ray.llm.chat import check_chat_model, load_tokenizer, tokenize_chat
from kgc_ray.llm.child_process import ChildExitedError, ChildProcess
from kgc_ray.llm.settings import LlmConfig
from kgc_ray.llm.vllm_worker import EngineRequest, EngineResponse, run_engine
from kgc_ray.stages import release_cuda_memory

_MAX_IN_FLIGHT = 1_024  # maximum unfinished requests; more than the engine runs at once, so that it is never idle
_BATCH_SIZE = 4_096  # prompts in a stage's batch; the engine drains at the end of each
_DEFAULT_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # an engine never spans nodes
    "VLLM_CPU_KVCACHE_SPACE": "4",  # GiB of KV cache in a CPU build, which otherwise claims most of the RAM
}
_REQUIRED_ENVIRONMENT = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}


class VllmBackend:
    """Starts its engine at the first request, and again after the engine has died or been closed."""

    is_compute_bound: ClassVar[bool] = True

    def __init__(self, llm: LlmConfig) -> None:
        import torch

        if not find_spec("vllm"):
            raise LlmError("vLLM is not installed where it must run. Install kgc-ray with its gpu extra.")
        if not is_cpu_build() and not torch.accelerator.is_available():
            raise LlmError(
                f"llm={str(llm)!r} needs a GPU, and this machine has none. "
                f"Run it on a GPU machine or cluster, or use hf:{llm.model} or an openai: server."
            )
        self._llm = llm
        self._tokenizer = load_tokenizer(llm)
        # A CPU engine crashes when it splits the prompt of a seeded request over two steps.
        self._supports_seeds = not is_cpu_build()
        self._process: ChildProcess | None = None

    @staticmethod
    def check(llm: LlmConfig) -> None:
        """Raise `LlmError` if `llm.model` is not a chat model."""
        check_chat_model(llm)

    @staticmethod
    def get_batch_size(llm: LlmConfig) -> int:
        """Return the number of prompts in one batch of a `GenerationStage`."""
        return _BATCH_SIZE

    @staticmethod
    def get_gpu_count(llm: LlmConfig, *, has_gpu: bool) -> int:
        """Return the number of GPUs that one engine for `llm` needs: 0 if the installed vLLM is a CPU build."""
        return 0 if is_cpu_build() else llm.settings.tensor_parallel

    def stream(self, pending: deque[Request], schema: dict[str, Any]) -> Iterator[list[Response]]:
        """Yield the responses to the requests in `pending` as they finish, constrained to the JSON `schema`."""
        settings, schema_json = self._llm.settings, json.dumps(schema)
        running: dict[str, tuple[Request, int]] = {}  # by request id, with the prompt's token count
        while pending or running:
            while pending and len(running) < _MAX_IN_FLIGHT:
                request = pending.popleft()
                tokens = tokenize_chat(self._tokenizer, request)
                if len(tokens) + settings.max_tokens > settings.context_tokens:
                    yield [Response(request, error=PROMPT_TOO_LONG_ERROR, is_model_output=False)]
                    continue
                request_id = uuid.uuid4().hex
                running[request_id] = request, len(tokens)
                seed = request.attempt if self._supports_seeds else None
                (self._process or self._start_engine()).send(
                    EngineRequest(request_id, tokens, schema_json, settings.temperature, settings.max_tokens, seed)
                )
            if running:
                responses = self._receive_message("vLLM's engine died", "Responses so far are stored: run this again.")
                # An id that is not in `running` belongs to an earlier stream that its caller abandoned.
                if responses := [response for response in responses if response.request_id in running]:
                    yield [self._decode_response(response, *running.pop(response.request_id)) for response in responses]

    def close(self) -> None:
        """End the engine process, which frees all of its memory."""
        if self._process:
            self._process.close()
            self._process = None

    def _start_engine(self) -> ChildProcess:
        release_cuda_memory()  # the engine requires `gpu_memory_share` of the GPU to be free
        self._process = ChildProcess(run_engine, _DEFAULT_ENVIRONMENT | dict(os.environ) | _REQUIRED_ENVIRONMENT)
        self._process.send(build_engine_arguments(self._llm))
        try:
            self._receive_message(f"vLLM cannot start {self._llm.model}", "Its log is on standard error.")
        except BaseException:
            self.close()
            raise
        return self._process

    def _receive_message(self, failure: str, remedy: str) -> Any:
        assert self._process
        try:
            message = self._process.receive()
        except ChildExitedError as error:
            message = f"its process ended with {error}"
        if isinstance(message, str):
            self.close()
            raise LlmError(f"{failure}: {message.rstrip('.')}. {remedy}")
        return message

    def _decode_response(self, response: EngineResponse, request: Request, prompt_token_count: int) -> Response:
        reason = response.finish_reason
        error = {"stop": None, "length": TRUNCATED_ERROR}.get(reason, f"the engine ended the response with {reason!r}")
        text = self._tokenizer.decode(response.tokens, skip_special_tokens=True)
        return Response(request, text, error, reason in ("stop", "length"), prompt_token_count, len(response.tokens))


def is_cpu_build() -> bool:
    """Return whether the installed vLLM is a CPU build. Reads package metadata, without importing vLLM."""
    installed = (*distributions(name="vllm"), *distributions(name="vllm-cpu"))
    return any("cpu" in package.name + package.version for package in installed)


def build_engine_arguments(llm: LlmConfig) -> dict[str, Any]:
    """Return the keyword arguments of `vllm.LLM` for `llm`."""
    settings = llm.settings
    arguments = {
        "model": llm.model,
        "tensor_parallel_size": settings.tensor_parallel,
        # Never the Ray executor, because the engine may already run in a Ray worker.
        "distributed_executor_backend": "mp" if settings.tensor_parallel > 1 else "uni",
        "max_model_len": settings.context_tokens,
        "gpu_memory_utilization": settings.gpu_memory_share,
        "enable_prefix_caching": True,
        "structured_outputs_config": {"backend": "xgrammar"},
    }
    # On a CPU, graph compilation takes minutes and needs a C++ compiler, and half precision is often emulated.
    return arguments | {"enforce_eager": True, "dtype": "float32"} if is_cpu_build() else arguments
