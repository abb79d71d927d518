"""Chat templates, for the back ends that run a model themselves."""

from typing import Any

from kgc_ray.errors import LlmError
from kgc_ray.llm.backend import Request, build_messages
from kgc_ray.llm.settings import LlmConfig
from kgc_ray.nn.pretrained import fetch_pretrained, translate_load_errors


def tokenize_chat(tokenizer: Any, request: Request) -> list[int]:
    """Return the token ids of `request` in the chat template of `tokenizer`, with reasoning disabled."""
    options = {"add_generation_prompt": True, "enable_thinking": False, "return_dict": False}
    return list(tokenizer.apply_chat_template(build_messages(request), **options))


def load_tokenizer(llm: LlmConfig) -> Any:
    """Return the tokenizer of `llm.model`, without downloading the weights."""
    from transformers import AutoTokenizer

    directory = fetch_pretrained(llm.model, weights=False)
    with translate_load_errors(llm.model):
        return AutoTokenizer.from_pretrained(directory)


def check_chat_model(llm: LlmConfig) -> None:
    """Raise `LlmError` if `llm.model` has no chat template. Downloads only the tokenizer, not the weights."""
    if not load_tokenizer(llm).chat_template:
        raise LlmError(f"{llm.model} has no chat template. Choose an instruction-tuned model.")
