"""Downloading and loading pretrained models, without running any code that they supply."""

import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from kgc_ray.errors import KgcError, ModelError
from kgc_ray.nn.sentence_config import is_mean_pooled_default, list_missing_module_files

_CONFIG_PATTERNS = ["*.json", "*.txt", "*.model", "*.jinja"]
_WEIGHTS_PATTERN = "model*.safetensors"  # never pickles, which run code
_LOAD_LOCK = threading.Lock()  # transformers patches `tie_weights` for the whole process while it loads a model


def fetch_pretrained(name: str, *, weights: bool = True) -> Path:
    """Return the local directory of the model `name`, which is a directory or a hub name that is downloaded once.

    With `weights` false, only configuration and tokenizer files are downloaded. Raises `ModelError` on failure.
    """
    if Path(name).is_dir():
        return Path(name).resolve()

    from huggingface_hub import snapshot_download

    def fetch_snapshot(*, offline: bool) -> Path:
        patterns = _CONFIG_PATTERNS + [_WEIGHTS_PATTERN] * weights
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*", local_files_only=offline))

    def add_module_files(directory: Path) -> Path:
        """Download the Pooling and Dense subdirectories of a sentence-transformers model, at the same revision."""
        if weights and (missing_paths := list_missing_module_files(directory)):
            snapshot_download(name, revision=directory.name, allow_patterns=missing_paths)
        return directory

    cached_directory = None
    with suppress(OSError, ValueError):  # a cached model needs no network
        directory = fetch_snapshot(offline=True)
        if any(directory.glob(_WEIGHTS_PATTERN)):
            cached_directory = directory
            if is_mean_pooled_default(directory) or not list_missing_module_files(directory):
                return directory
    with translate_load_errors(name):
        return add_module_files(cached_directory or fetch_snapshot(offline=False))


def load_config(directory: Path) -> Any:
    """Return the transformers config in `directory`, without the options that load custom code or hub kernels."""
    from transformers import AutoConfig

    with translate_load_errors(directory):
        config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
    config._attn_implementation = None
    for name in ("auto_map", "quantization_config", "transformers_weights"):
        vars(config).pop(name, None)
    return config


def check_builtin_architecture(directory: Path, config: Any) -> None:
    """Raise `ModelError` if the encoder in `directory` needs its own code instead of the built-in model of `config`.

    Such code can compute something else from the same weights. An `auto_map` is harmless only if transformers
    has since adopted the architecture, in which case it names the built-in configuration class.
    """
    auto_map = _read_raw_config(directory).get("auto_map") or {}
    if "AutoModel" in auto_map and not auto_map.get("AutoConfig", "").endswith(f".{type(config).__name__}"):
        raise ModelError(
            f"The encoder {directory} needs custom code (auto_map has AutoModel={auto_map['AutoModel']!r}), "
            "which is never run. Choose an encoder whose architecture is built into transformers."
        )


def load_weights(model_class: Any, directory: Path, **options: Any) -> Any:
    """Return the model of class `model_class` in `directory`, or raise `ModelError` unless its weights all load.

    `options` go to `from_pretrained`. A pooler may be absent, and the checkpoint may have heads or further layers.
    """
    with _LOAD_LOCK, translate_load_errors(directory):
        quantization = _read_raw_config(directory).get("quantization_config")
        if quantization and "config" in options:  # `load_config` drops it, so the scales would not be applied
            raise ModelError(
                f"The model {directory} is quantised (quant_method={quantization.get('quant_method')!r}), "
                "which is not supported. Choose its unquantised checkpoint."
            )
        model, loading_info = model_class.from_pretrained(
            directory,
            use_safetensors=True,
            use_kernels=False,  # on a GPU, transformers would download kernels from the hub and run them
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # reported below, by name
            output_loading_info=True,
            **options,
        )
    keys_by_problem = {
        "missing from the checkpoint": [key for key in loading_info["missing_keys"] if "pooler" not in key.split(".")],
        "of another shape than config.json specifies": [key for key, *_ in loading_info["mismatched_keys"]],
        "unknown to the architecture": [key for key in loading_info["unexpected_keys"] if _is_layer_weight(model, key)],
    }
    for problem, keys in keys_by_problem.items():
        if keys:
            raise ModelError(
                f"The model {directory} does not load as {type(model).__name__}: {len(keys)} weight(s) are {problem}, "
                f"such as {min(keys)}. Choose an unquantised checkpoint that needs no custom code."
            )
    return model


def _is_layer_weight(model: Any, key: str) -> bool:
    """Return whether `key` names a weight or a quantisation scale, not a buffer, inside a numbered layer of `model`."""
    match = re.fullmatch(r"(.*?\.\d+)\..*\.(weight\w*|SCB)", key)
    if not match:
        return False
    layer_names = {match[1], match[1].removeprefix(f"{model.base_model_prefix}.")}
    return any(name in layer_names for name, _ in model.named_modules())


def _read_raw_config(directory: Path) -> Any:
    return json.loads((directory / "config.json").read_bytes())


@contextmanager
def translate_load_errors(name: str | Path) -> Iterator[None]:
    """Within the block, silence transformers' logging, and raise any failure to load `name` as a `ModelError`."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except KgcError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"Cannot open the model {name}: {reason}\nCheck the name. For an offline machine, run `kgc fetch` first."
        ) from error
    finally:
        logging.set_verbosity(verbosity)
