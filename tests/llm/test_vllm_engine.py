"""Our vLLM calls against the CUDA package of the gpu extra. Without a GPU, a mock replaces the engine core.

`make test-vllm` runs this.
"""

import inspect
import json
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer

import kgc_ray
from kgc_ray.errors import LlmError
from kgc_ray.llm.settings import LlmConfig, LlmSettings
from kgc_ray.llm.vllm_engine import VllmBackend, build_engine_arguments, is_cpu_build
from kgc_ray.llm.vllm_worker import EngineRequest, EngineResponse, build_grammar, step_engine
from kgc_ray.models.kermit.prompts import AnswerDescription, ExplainedAnswerDescription, RelationPhrases
from kgc_ray.nn.pretrained import fetch_pretrained
from tests.helpers import make_graph
from tests.pretrained_models import SMOL_LM

vllm = pytest.importorskip("vllm")

GRAPH = make_graph([("Lisbon", "capital of", "Portugal"), ("Paris", "capital of", "France")])
VALID_FIELDS = {"phrase": "p", "inverse": "q", "answers": list("abcde"), "description": "d", "explanation": "e"}


@pytest.fixture
def model_path():
    return str(fetch_pretrained(SMOL_LM))


@pytest.fixture(autouse=True)
def platform(monkeypatch):
    """Without a GPU, vLLM detects no platform and cannot build its configuration."""
    if not torch.cuda.is_available():
        from vllm.platforms.cpu import CpuPlatform

        monkeypatch.setattr(vllm.platforms, "_current_platform", CpuPlatform())
        monkeypatch.setattr(CpuPlatform, "check_and_update_config", lambda *_: None)  # it requires CPU kernels


def test_vllm_accepts_the_engine_s_arguments(model_path):
    arguments = build_engine_arguments(LlmConfig.parse(f"vllm:{model_path}", None, LlmSettings(tensor_parallel=3)))
    inspect.signature(vllm.LLM).bind(**arguments)
    structured = vllm.config.StructuredOutputsConfig(**arguments.pop("structured_outputs_config"))
    config = vllm.EngineArgs(**arguments, structured_outputs_config=structured).create_engine_config()
    assert config.parallel_config.tensor_parallel_size == 3
    assert config.cache_config.enable_prefix_caching
    assert config.structured_outputs_config.backend == "xgrammar"


@pytest.mark.parametrize("response_type", [RelationPhrases, AnswerDescription, ExplainedAnswerDescription])
def test_xgrammar_constrains_responses_to_the_schema(model_path, response_type):
    import xgrammar

    compiler = xgrammar.GrammarCompiler(
        xgrammar.TokenizerInfo.from_huggingface(AutoTokenizer.from_pretrained(model_path))
    )
    grammar = compiler.compile_grammar(build_grammar(json.dumps(response_type.model_json_schema())))
    response = {name: VALID_FIELDS[name] for name in response_type.model_fields}
    last_field = list(response)[-1]
    assert xgrammar.GrammarMatcher(grammar).accept_string(json.dumps(response))
    assert not xgrammar.GrammarMatcher(grammar).accept_string(json.dumps(response, separators=(",  ", ": ")))
    for invalid in (
        json.dumps(response, indent=9),
        json.dumps(response | {last_field: "x" * 999}),
        json.dumps(response | {"more": 1}),
    ):
        assert not xgrammar.GrammarMatcher(grammar).accept_string(invalid)


class MockEngineCore:
    """Replaces the part of vLLM that runs the model. Each step finishes the newest request, with its prompt echoed."""

    def __init__(self):
        self.requests, self.pending = [], []

    def __getattr__(self, name):
        return lambda *arguments, **options: None

    def get_supported_tasks(self):
        return ("generate",)

    def add_request(self, request):
        self.requests.append(request)
        self.pending.append(request)

    def get_output(self):
        from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason

        request = self.pending.pop()
        reason = FinishReason.STOP if request.sampling_params.seed else FinishReason.LENGTH
        output = EngineCoreOutput(request.request_id, list(request.prompt_token_ids), finish_reason=reason)
        return EngineCoreOutputs(outputs=[output])


def test_requests_pass_through_vllm_s_front_end(model_path, monkeypatch):
    from vllm.v1.engine import llm_engine

    core, inbox, schema = MockEngineCore(), SimpleQueue(), json.dumps(AnswerDescription.model_json_schema())
    monkeypatch.setattr(llm_engine, "EngineCoreClient", SimpleNamespace(make_client=lambda *_, **options: core))
    engine = vllm.LLM(**build_engine_arguments(LlmConfig.parse(f"vllm:{model_path}", None, LlmSettings()))).llm_engine
    inbox.put(EngineRequest("first", [100, 101], schema, temperature=0.3, max_tokens=9, seed=0))
    inbox.put(EngineRequest("second", [200], schema, temperature=0.3, max_tokens=9, seed=1))

    assert step_engine(engine, inbox) == [EngineResponse("second", [200], "stop")]
    assert step_engine(engine, inbox) == [EngineResponse("first", [100, 101], "length")]
    sampling = core.requests[-1].sampling_params
    assert (sampling.temperature, sampling.max_tokens, sampling.seed) == (0.3, 9, 1)
    assert sampling.structured_outputs._backend == "xgrammar"
    assert sampling.structured_outputs.grammar == build_grammar(schema)


@pytest.mark.skipif(torch.cuda.is_available() or is_cpu_build(), reason="needs a CUDA build and no GPU")
def test_the_cuda_build_requests_gpus_and_fails_without_one(tmp_path):
    assert (
        VllmBackend.get_gpu_count(
            LlmConfig.parse(f"vllm:{SMOL_LM}", None, LlmSettings(tensor_parallel=2)), has_gpu=False
        )
        == 2
    )
    with pytest.raises(LlmError, match="needs a GPU"):
        kgc_ray.enrich(GRAPH, tmp_path, llm=f"vllm:{SMOL_LM}")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_engine_enriches_a_graph(tmp_path):
    assert kgc_ray.enrich(GRAPH, tmp_path, llm=f"vllm:{SMOL_LM}", settings={"gpu_memory_share": 0.3}).complete
