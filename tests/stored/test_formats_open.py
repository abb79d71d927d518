"""Directories that an earlier release wrote must load in every later one, and give the same results."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import kgc_ray
from benchmarks.mock_llm_server import MODEL
from kgc_ray.calibration.model import Calibration
from kgc_ray.errors import InputError, StorageError
from kgc_ray.inference import model_directory
from kgc_ray.inference.review import ReviewStore
from kgc_ray.llm import cache
from kgc_ray.pipeline import enrichment_directory
from kgc_ray.storage import Directory
from tests.helpers import assert_same_answers

ARCHIVES = sorted(Path(__file__).parent.glob("*.zip"))
VERSIONED_FILES = {  # the module that defines each file's FORMAT_VERSION
    "fused/manifest.json": model_directory,
    "kermit.enrichment/enrichment.json": enrichment_directory,
    "kermit.enrichment/replies/store.json": cache,
    "cosign.llm/store.json": cache,
}


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.stem)
def stored(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path)
    return tmp_path


def test_stored_models_reproduce_their_answers(stored):
    for name, expected in json.loads((stored / "expected.json").read_text()).items():
        answers = kgc_ray.load_model(stored / name).predict(**expected["query"], top=100).model_dump()["answers"]
        answers_by_id = {answer["id"]: answer for answer in answers}  # another CPU may reorder near ties
        actual = [answers_by_id[answer["id"]] for answer in expected["prediction"]["answers"]]
        assert_same_answers({"answers": actual}, expected["prediction"])


def test_stored_rejection_still_excludes_its_fact(stored):
    [rejected] = ReviewStore(Directory(stored / "fused")).rejected
    ranker = kgc_ray.load_model(stored / "fused")
    for context, is_listed in (("all", False), ("train", True)):
        answers = ranker.predict(head=rejected.head, relation=rejected.relation, top=100, context=context).answers
        assert (rejected.tail in [answer.id for answer in answers]) == is_listed


def test_cached_responses_are_not_requested_again(stored, server):
    graph = kgc_ray.load_model(stored / "kermit").graph
    assert kgc_ray.enrich(graph, stored / "kermit.enrichment", llm=f"openai:{MODEL}", llm_url=server.url).complete
    assert server.calls == 0
    assert cache.ResponseCache.from_records(cache.read_records(Directory(stored / "cosign.llm"))).values


def test_calibration_without_merging_parameters_averages_both_directions(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "format-1.zip", tmp_path)
    assert "merged" not in load_file(tmp_path / "fused/calibration.safetensors")
    logits = torch.tensor([[-3.0, 0.5, 4.0], [1.0, 0.5, -7.0]])
    torch.testing.assert_close(Calibration.load(tmp_path / "fused").merge_directions(logits), logits.mean(dim=0))


def test_calibration_migration_keeps_stored_parameters_and_supplies_no_others(tmp_path):
    tensors = Calibration().state_dict() | {"merged": torch.tensor([0.5, -1.0])}
    save_file(tensors, tmp_path / "calibration.safetensors")
    assert Calibration.load(tmp_path).merged.tolist() == [0.5, -1.0]
    del tensors["asked"]
    save_file(tensors, tmp_path / "calibration.safetensors")
    with pytest.raises(RuntimeError, match="asked"):
        Calibration.load(tmp_path)


def test_current_formats_have_an_archive_and_newer_versions_are_rejected(tmp_path):
    shutil.unpack_archive(ARCHIVES[-1], tmp_path)
    for name, module in VERSIONED_FILES.items():
        content = json.loads((tmp_path / name).read_text())
        assert content["format_version"] == module.FORMAT_VERSION
        (tmp_path / name).write_text(json.dumps(content | {"format_version": 99}))
    for load in (
        lambda: kgc_ray.load_model(tmp_path / "fused"),
        lambda: kgc_ray.enrich("places", tmp_path / "kermit.enrichment", llm="openai:any", dry_run=True),
        lambda: list(cache.read_records(Directory(tmp_path / "cosign.llm"))),
    ):
        with pytest.raises(StorageError, match=r"format version 99; this release reads \d"):
            load()


def test_enrichment_manifest_without_a_version_is_rejected(stored):
    path = stored / "kermit.enrichment/enrichment.json"
    path.write_text(path.read_text().replace("format_version", "version"))
    with pytest.raises(InputError, match="damaged"):
        enrichment_directory.EnrichmentDirectory(Directory(path.parent))
