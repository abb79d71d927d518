"""Convert a transformers model with the Llama architecture to GGUF, the format of llama.cpp's server."""

import json

import gguf
import numpy as np
from safetensors import safe_open
from transformers import AutoConfig, AutoTokenizer

from kgc_ray.nn.pretrained import fetch_pretrained


def convert_to_gguf(model_name, output_path):
    """Write the Hugging Face model `model_name` to `output_path`, with its matrices quantized to 8 bits."""
    directory = fetch_pretrained(model_name)
    config = AutoConfig.from_pretrained(directory)
    writer = gguf.GGUFWriter(output_path, "llama")
    _add_model_metadata(writer, config)
    _add_tokenizer_metadata(writer, AutoTokenizer.from_pretrained(directory))

    name_map = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    # Rotary embeddings: transformers pairs a head's dimensions i and i + head_dim / 2; llama.cpp pairs adjacent ones.
    rotary_order = np.arange(config.head_dim).reshape(2, -1).T.ravel()
    with safe_open(directory / "model.safetensors", "pt") as weights:
        for key in weights.keys():  # noqa: SIM118 (not a dict)
            values = weights.get_tensor(key).float().numpy()
            if key.endswith(("q_proj.weight", "k_proj.weight")):
                values = values[(np.arange(0, len(values), config.head_dim)[:, None] + rotary_order).ravel()]
            quantization = gguf.GGMLQuantizationType["Q8_0" if values.ndim > 1 else "F32"]
            tensor_name = name_map.get_name(key.removesuffix(".weight")) + ".weight"
            writer.add_tensor(tensor_name, gguf.quantize(values, quantization), raw_dtype=quantization)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_model_metadata(writer, config):
    sizes = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "rope.dimension_count": config.head_dim,
    }
    for key, size in sizes.items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_float32("llama.attention.layer_norm_rms_epsilon", config.rms_norm_eps)
    writer.add_float32("llama.rope.freq_base", config.rope_parameters["rope_theta"])


def _add_tokenizer_metadata(writer, tokenizer):
    token_ids = list(range(len(tokenizer)))
    special_ids = tokenizer.added_tokens_decoder
    token_types = [gguf.TokenType["CONTROL" if token_id in special_ids else "NORMAL"].value for token_id in token_ids]
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    for key, text in {"ggml.model": "gpt2", "ggml.pre": "smollm", "chat_template": tokenizer.chat_template}.items():
        writer.add_string(f"tokenizer.{key}", text)
    writer.add_array("tokenizer.ggml.tokens", tokenizer.convert_ids_to_tokens(token_ids))
    writer.add_array("tokenizer.ggml.token_type", token_types)
    writer.add_array("tokenizer.ggml.merges", list(map(" ".join, merges)))
    writer.add_uint32("tokenizer.ggml.eos_token_id", tokenizer.eos_token_id)
