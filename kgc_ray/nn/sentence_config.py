"""The configuration files of sentence-transformers, which declare an encoder's pooling, prompts and projection."""

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from kgc_ray.errors import ModelError

Role = Literal["query", "document"]

_MODULES_FILE = "modules.json"
_MODEL_FILE = "config_sentence_transformers.json"
_TRANSFORMER_FILE = "sentence_bert_config.json"
_PROMPT_NAMES: dict[Role, tuple[str, ...]] = {"query": ("query",), "document": ("document", "passage", "corpus")}
_MODULE_FILES = {"Pooling": ("config.json",), "Dense": ("config.json", "model.safetensors")}
# The older layout has one boolean for each mode. The order is that of concatenation.
_MODE_BY_FLAG = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# Options that change the output, each with the only value that is supported.
_TRANSFORMER_DEFAULTS = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "processing_kwargs": None,
    "query_expansion": None,
}
_PROJECTION_DEFAULTS = {
    "module_input_name": "sentence_embedding",
    "module_output_name": "sentence_embedding",
    "use_residual": False,
}
# Hub cache directories of the default encoders, which are usable offline without their 1_Pooling/config.json.
_MEAN_POOLED_DEFAULTS = {
    "models--sentence-transformers--all-MiniLM-L6-v2",
    "models--sentence-transformers--paraphrase-multilingual-MiniLM-L12-v2",
}


@dataclass(frozen=True)
class SentenceModule:
    """One entry of modules.json."""

    class_name: str  # fully qualified unless the class is one of sentence-transformers
    path: str  # relative to the model directory


def read_modules(directory: Path) -> list[SentenceModule]:
    """Return the modules of the model in `directory`: none for a plain transformers checkpoint."""
    return [
        SentenceModule(
            entry["type"].rpartition(".")[2] if entry["type"].startswith("sentence_transformers.") else entry["type"],
            entry["path"],
        )
        for entry in _read_json(directory / _MODULES_FILE)
    ]


def list_missing_module_files(directory: Path) -> list[str]:
    """Return the relative paths of the Pooling and Dense files that modules.json requires and `directory` lacks."""
    paths = (
        str(PurePosixPath(module.path, name))
        for module in read_modules(directory)
        for name in _MODULE_FILES.get(module.class_name, ())
    )
    return [path for path in paths if not (directory / path).is_file()]


def is_mean_pooled_default(directory: Path) -> bool:
    """Return whether `directory` is a hub cache snapshot of a default encoder, whose pooling is known."""
    return directory.parent.parent.name in _MEAN_POOLED_DEFAULTS


def check_modules(directory: Path) -> None:
    """Raise `ModelError` unless every module of the model in `directory` is supported and has its files."""
    modules = read_modules(directory)
    names = [module.class_name for module in modules]
    if modules and (names[:2] != ["Transformer", "Pooling"] or set(names[2:]) - {"Dense", "Normalize"}):
        raise ModelError(
            f"The encoder {directory} has the modules {', '.join(names)} in {_MODULES_FILE}. "
            "Choose an encoder with Transformer, Pooling, and then only Dense or Normalize."
        )
    if (missing_paths := list_missing_module_files(directory)) and not is_mean_pooled_default(directory):
        raise ModelError(
            f"The encoder {directory} lacks {', '.join(missing_paths)}, which its {_MODULES_FILE} requires. "
            "Run `kgc fetch` with network access, or copy the files from the model's repository. "
            "Weights must be in safetensors format."
        )
    _check_options(directory / _TRANSFORMER_FILE, _TRANSFORMER_DEFAULTS)
    for module in modules[2:]:
        _check_options(directory / module.path / "config.json", _PROJECTION_DEFAULTS)


def read_module_config(directory: Path, module: SentenceModule) -> dict[str, Any]:
    """Return the config.json of `module`, with the older layout's booleans converted to a `pooling_mode` list."""
    config = dict(_read_json(directory / module.path / "config.json"))
    if module.class_name == "Pooling":
        modes = config.get("pooling_mode") or [mode for flag, mode in _MODE_BY_FLAG.items() if config.get(flag)]
        config["pooling_mode"] = [modes] if isinstance(modes, str) else modes or ["mean"]
    return config


def read_prompts(directory: Path) -> dict[Role, str]:
    """Return each role's prompt: the one named for the role, else that of `default_prompt_name`, else ""."""
    config = _read_json(directory / _MODEL_FILE)
    prompts = config.get("prompts") or {}
    default_name = config.get("default_prompt_name")
    return {
        role: next((prompts[name] for name in (*names, default_name) if prompts.get(name)), "")
        for role, names in _PROMPT_NAMES.items()
    }


def read_truncate_dim(directory: Path) -> Any:
    """Return how many leading dimensions of an embedding the model in `directory` keeps, or None for all."""
    return _read_json(directory / _MODEL_FILE).get("truncate_dim")


def requires_lowercase(directory: Path) -> bool:
    """Return whether the model in `directory` lowercases text before its tokenizer."""
    return bool(_read_json(directory / _TRANSFORMER_FILE).get("do_lower_case"))


def _check_options(path: Path, supported_values: dict[str, Any]) -> None:
    config = _read_json(path)
    for name, supported in supported_values.items():
        if config.get(name) and config[name] != supported:
            raise ModelError(
                f"{path} sets {name}={config[name]!r}, but only {supported!r} is supported. Choose another encoder."
            )


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}
