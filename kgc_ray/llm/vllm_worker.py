"""The code that calls vLLM. It runs in the engine process, and maps prompt tokens to response tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from queue import SimpleQueue
from typing import Any


@dataclass(frozen=True)
class EngineRequest:
    """One prompt to complete. `schema` is the response's JSON schema, serialized."""

    request_id: str
    prompt_tokens: list[int]
    schema: str
    temperature: float
    max_tokens: int
    seed: int | None


@dataclass(frozen=True)
class EngineResponse:
    """The completion of the request `request_id`. `finish_reason` is vLLM's: "stop", "length" or a failure."""

    request_id: str
    tokens: list[int]
    finish_reason: str


def run_engine(inbox: SimpleQueue[Any], send: Callable[[Any], None]) -> None:
    """Start an engine and serve requests until the process ends.

    `inbox` gives the keyword arguments of `vllm.LLM`, and then EngineRequests. `send` gets None once the engine has
    started, and then lists of EngineResponses. After an exception, its last message is the exception's text.
    """
    try:
        import vllm

        llm = vllm.LLM(**inbox.get())
        send(None)
        while True:
            if responses := step_engine(llm.llm_engine, inbox):
                send(responses)
    except Exception as error:
        send(f"{type(error).__name__}: {error}")
        raise


def step_engine(engine: Any, inbox: SimpleQueue[Any]) -> list[EngineResponse]:
    """Add the requests in `inbox` to `engine`, run one step, and return the responses that it finished.

    Blocks while the engine is idle. `LLM.generate` is not used because it returns nothing until its last response.
    """
    while not inbox.empty() or not engine.has_unfinished_requests():
        request = inbox.get()
        prompt = {"type": "token", "prompt_token_ids": request.prompt_tokens}
        engine.add_request(request.request_id, prompt, _build_sampling_params(request))
    return [
        EngineResponse(output.request_id, list(output.outputs[0].token_ids), output.outputs[0].finish_reason)
        for output in engine.step()
        if output.finished
    ]


@cache
def build_grammar(schema: str) -> str:
    """Return the EBNF grammar of the serialized JSON `schema`, with one space after each comma and colon.

    vLLM's own conversion allows either unbounded whitespace, on which a model can loop until `max_tokens`,
    or none, which forces unlikely tokens and yields strings of punctuation.
    """
    import xgrammar

    return str(xgrammar.Grammar.from_json_schema(schema, any_whitespace=False, separators=(", ", ": ")))


def _build_sampling_params(request: EngineRequest) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

    return SamplingParams(
        temperature=request.temperature,
        max_tokens=request.max_tokens,
        seed=request.seed,
        structured_outputs=StructuredOutputsParams(grammar=build_grammar(request.schema)),
        output_kind=RequestOutputKind.FINAL_ONLY,
        detokenize=False,  # the parent process decodes, in parallel with the next step
    )
