"""The LLM back ends, by the prefix of an LLM's name. Each class is imported on first use."""

from typing import NamedTuple


class BackendEntry(NamedTuple):
    """Where a back end's class is, and what must be known about it without importing its libraries."""

    class_path: str  # "module:class"
    is_server: bool = False  # the model runs on the server at --llm-url; otherwise each worker loads its weights


BACKENDS = {
    "vllm": BackendEntry("kgc_ray.llm.vllm_engine:VllmBackend"),
    "hf": BackendEntry("kgc_ray.llm.local_model:LocalModelBackend"),
    "openai": BackendEntry("kgc_ray.llm.server:ServerBackend", is_server=True),
}
