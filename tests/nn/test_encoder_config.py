"""An encoder runs as its configuration files declare, or is rejected. sentence-transformers is the reference."""

import json
import pickle
import shutil

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from tokenizers import Tokenizer as TokenizerBackend
from tokenizers import models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from kgc_ray.errors import ModelError
from kgc_ray.models.cosign.t5 import T5
from kgc_ray.models.kermit.enrichment import Enrichment
from kgc_ray.models.kermit.fit import build_task
from kgc_ray.models.kermit.scorer import KermitScorer
from kgc_ray.models.kermit.settings import KermitSettings
from kgc_ray.nn.encoder import TextEncoder
from kgc_ray.nn.entities import format_entity_texts
from kgc_ray.nn.frozen import FrozenTextEncoder
from kgc_ray.nn.pretrained import fetch_pretrained, load_weights
from kgc_ray.training.distributed_context import DistributedContext
from tests.pretrained_models import MINI_LM, TINY_BERT

SHAPE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
TEXTS = ["Paris", "The Capital of France, on the Seine", "a river", "Rome is a city in Italy"]
PROMPTS = {"query": "find the answer: ", "document": "passage: "}
LAYER_KEY = "encoder.layer.1.output.dense.weight"


@pytest.fixture(scope="module")
def bert_directory(tmp_path_factory):
    directory, source = tmp_path_factory.mktemp("bert"), fetch_pretrained(TINY_BERT)
    torch.manual_seed(0)
    AutoModel.from_config(AutoConfig.from_pretrained(source, initializer_range=0.3, **SHAPE)).save_pretrained(directory)
    AutoTokenizer.from_pretrained(source).save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def decoder_directory(tmp_path_factory):
    """A causal model whose cased byte-level tokenizer appends an end token and prepends nothing."""
    directory, backend = tmp_path_factory.mktemp("decoder"), TokenizerBackend(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(special_tokens=["<end>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    backend.train_from_iterator([prompt + text for prompt in PROMPTS.values() for text in TEXTS], trainer)
    backend.post_processor = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", 0)])
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<end>").save_pretrained(directory)
    config = AutoConfig.for_model("llama", vocab_size=backend.get_vocab_size(), initializer_range=0.3, **SHAPE)
    AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    return directory


def save_variant(source, directory, mode="mean", layers=(), include_prompt=True, **options):
    modules = [Transformer(str(source)), Pooling(16, mode, include_prompt), *layers]
    SentenceTransformer(modules=modules, device="cpu", **options).save(str(directory), create_model_card=False)
    return directory


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def encode_frozen(frozen, texts, role):
    return frozen.encode_sequences(frozen.tokenize_texts(texts, role), "fp32", role)


def encode_reference(directory, texts, **options):
    reference = SentenceTransformer(str(directory), device="cpu")
    return reference.encode(texts, convert_to_tensor=True, normalize_embeddings=True, **options).float()


def assert_matches_reference(directory, stored_directory, prompt_names=("query", "document")):
    frozen = FrozenTextEncoder.from_pretrained(str(directory), 64)
    stored_directory.mkdir()
    frozen.save(stored_directory)
    restored = pickle.loads(pickle.dumps(FrozenTextEncoder.load(stored_directory, None)))
    for role, prompt_name in zip(("query", "document"), prompt_names, strict=True):
        expected = encode_reference(directory, TEXTS, prompt_name=prompt_name)
        for candidate in (frozen, restored):
            torch.testing.assert_close(encode_frozen(candidate, TEXTS, role), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("mode", [*Pooling.POOLING_MODES, ("mean_sqrt_len_tokens", "cls", "mean")], ids=str)
def test_pooling_and_prompts_match_the_reference(bert_directory, tmp_path, mode, include_prompt):
    directory = save_variant(bert_directory, tmp_path / "encoder", mode, (), include_prompt, prompts=PROMPTS)
    assert_matches_reference(directory, tmp_path / "stored")


def test_older_pooling_layout_is_read(bert_directory, tmp_path):
    directory = save_variant(bert_directory, tmp_path)
    flags = {"word_embedding_dimension": 16, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (directory / "1_Pooling/config.json").write_text(json.dumps(flags))
    frozen = FrozenTextEncoder.from_pretrained(str(directory), 64)
    torch.testing.assert_close(
        frozen.encode_sequences(frozen.tokenize_texts(TEXTS), "fp32"), encode_reference(directory, TEXTS)
    )


def test_dense_normalize_and_truncate_dim_match_the_reference(bert_directory, tmp_path):
    layers = [Dense(16, 12), Normalize(), Dense(12, 8, bias=False, activation_function=None), Normalize()]
    directory = save_variant(bert_directory, tmp_path / "encoder", "mean", layers, truncate_dim=6)
    assert_matches_reference(directory, tmp_path / "stored")


def test_passage_and_default_prompts_are_fallbacks(bert_directory, tmp_path):
    options = {"prompts": {"passage": "passage: ", "sts": "similar to: "}, "default_prompt_name": "sts"}
    directory = save_variant(bert_directory, tmp_path / "encoder", **options)
    assert_matches_reference(directory, tmp_path / "stored", ("sts", "passage"))


@pytest.mark.parametrize("do_lower_case", [False, True])
def test_decoder_with_last_token_pooling_matches_the_reference(decoder_directory, tmp_path, do_lower_case):
    directory = save_variant(decoder_directory, tmp_path / "encoder", "lasttoken", prompts=PROMPTS)
    update_json(directory / "sentence_bert_config.json", do_lower_case=do_lower_case)
    assert_matches_reference(directory, tmp_path / "stored")


def test_causal_checkpoint_without_modules_pools_its_last_token(decoder_directory, tmp_path):
    assert_matches_reference(decoder_directory, tmp_path / "stored")


def test_model_stored_without_pooling_is_mean_pooled_without_prompts(bert_directory, tmp_path):
    directory = save_variant(bert_directory, tmp_path / "encoder", "cls", prompts=PROMPTS)
    (stored_directory := tmp_path / "stored").mkdir()
    FrozenTextEncoder.from_pretrained(str(directory), 64).save(stored_directory)
    for name in ("input_template.json", "encoder/pooling.json"):
        (stored_directory / name).unlink()
    actual = encode_frozen(FrozenTextEncoder.load(stored_directory, None), TEXTS, "query")
    torch.testing.assert_close(actual, encode_reference(bert_directory, TEXTS))


@pytest.mark.parametrize("layout", ["sep", "predicted-only"])
def test_kermit_encoders_match_the_reference_and_are_stored(bert_directory, europe, tmp_path, layout):
    directory = save_variant(bert_directory, tmp_path / "encoder", "max", [Dense(16, 8)], False, prompts=PROMPTS)
    settings = KermitSettings(encoder=str(directory), entity_tokens=128, layout=layout, training={"precision": "fp32"})
    task = build_task(europe, Enrichment.empty(), settings, 0, DistributedContext(0, 1, torch.device("cpu")))
    task(0).backward()
    assert all(weight.grad is not None for weight in task.parameters())
    (stored_directory := tmp_path / "stored").mkdir()
    task.build_scorer().save(stored_directory)
    scorer = KermitScorer.load(stored_directory, europe.train)

    texts = list(format_entity_texts(europe.entities.names, europe.entities.descriptions))
    input_builder = scorer.input_builder
    queries = europe.valid[:3].to_queries()[0]
    query_texts = [
        "a city"
        if layout == "predicted-only"
        else f"{texts[entity]} [SEP] {input_builder.phrases[relation]} [SEP] a city"
        for entity, relation in zip(queries.entities, queries.relations, strict=True)
    ]
    query_tokens = input_builder.build_query_inputs(
        queries, input_builder.tokenize_predicted_texts(["a city"] * len(queries))
    )
    actual = scorer.model.query_encoder(query_tokens).cpu()
    torch.testing.assert_close(actual, encode_reference(directory, query_texts, prompt_name="query"))
    actual = scorer.model.entity_encoder(input_builder.build_entity_inputs(np.arange(len(texts)))).cpu()
    torch.testing.assert_close(actual, encode_reference(directory, texts, prompt_name="document"))


@pytest.mark.parametrize(
    ("file_name", "changes", "message"),
    [
        ("config.json", {"auto_map": {"AutoModel": "custom.Model"}}, "custom code.*custom.Model"),
        ("config.json", {"quantization_config": {"quant_method": "fp8"}}, "quantised.*fp8"),
        ("config.json", {"num_hidden_layers": 3}, "missing from the checkpoint, such as encoder.layer.2"),
        ("config.json", {"intermediate_size": 8}, "another shape.*encoder.layer.0.intermediate"),
        ("1_Pooling/config.json", {"pooling_mode": "attention"}, "unsupported value 'attention'"),
        ("2_Dense/config.json", {"activation_function": "custom.Tanh"}, "unsupported value 'custom.Tanh'"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual=True"),
        ("2_Dense/config.json", {"in_features": 4}, "in_features=4"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task='fill-mask'"),
    ],
)
def test_unsupported_configuration_is_rejected(bert_directory, tmp_path, file_name, changes, message):
    update_json(save_variant(bert_directory, tmp_path, layers=[Dense(16, 8)]) / file_name, **changes)
    with pytest.raises(ModelError, match=message):
        TextEncoder.from_pretrained(tmp_path)


def test_custom_module_is_rejected(bert_directory, tmp_path):
    path = save_variant(bert_directory, tmp_path) / "modules.json"
    path.write_text(json.dumps([*json.loads(path.read_text()), {"type": "custom.Dense", "path": "2_Dense"}]))
    with pytest.raises(ModelError, match=r"Transformer, Pooling, custom\.Dense"):
        TextEncoder.from_pretrained(tmp_path)


def test_quantisation_scales_without_a_configuration_are_rejected(bert_directory, tmp_path):
    path = shutil.copytree(bert_directory, tmp_path / "encoder") / "model.safetensors"
    save_file(load_file(path) | {f"{LAYER_KEY}_scale": torch.ones(1)}, path)
    with pytest.raises(ModelError, match=f"unknown to the architecture, such as {LAYER_KEY}_scale"):
        TextEncoder.from_pretrained(path.parent)


def test_llm_without_its_output_layer_is_rejected(decoder_directory, tmp_path):
    AutoModel.from_pretrained(decoder_directory).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=r"missing from the checkpoint, such as lm_head\.weight"):
        load_weights(AutoModelForCausalLM, tmp_path)


def test_t5_may_drop_layers_but_not_lack_them(tiny_t5, tmp_path):
    assert len(T5.from_pretrained(tiny_t5, layers=1).transformer.encoder.block) == 1
    directory = shutil.copytree(tiny_t5, tmp_path / "t5")
    update_json(directory / "config.json", num_layers=3)
    with pytest.raises(ModelError, match=r"missing from the checkpoint, such as encoder\.block\.2"):
        T5.from_pretrained(directory)


@pytest.mark.parametrize(
    ("name", "is_online"), [("someone/encoder", True), ("someone/encoder", False), (MINI_LM, False)]
)
def test_cache_without_module_directories(bert_directory, tmp_path, monkeypatch, name, is_online):
    source = save_variant(bert_directory, tmp_path / "source", "mean" if name == MINI_LM else "cls")
    repository, revision = tmp_path / f"models--{name.replace('/', '--')}", "0" * 40
    snapshot = shutil.copytree(source, repository / "snapshots" / revision, ignore=shutil.ignore_patterns("1_Pooling"))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def download_snapshot(repository_id, allow_patterns, local_files_only=False, **options):
        for path in [] if local_files_only else allow_patterns:
            (snapshot / path).parent.mkdir()
            shutil.copy(source / path, snapshot / path)
        return snapshot

    if is_online:
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    if is_online or name == MINI_LM:
        actual = encode_frozen(FrozenTextEncoder.from_pretrained(name, 64), TEXTS, "document")
        torch.testing.assert_close(actual, encode_reference(source, TEXTS))
    else:
        with pytest.raises(ModelError, match=r"lacks 1_Pooling/config\.json.*kgc fetch"):
            FrozenTextEncoder.from_pretrained(name, 64)
