"""An address survives conversion to a string, and holds no secret. Parsing these makes no network call."""

import pickle

import pytest

from kgc_ray.errors import InputError
from kgc_ray.pipeline.runs import resolve_persistent_file
from kgc_ray.storage import Directory

AZURE = "abfs://container@account.dfs.core.windows.net"


@pytest.fixture(autouse=True)
def no_metadata_service(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.mark.parametrize(
    "address",
    [
        f"{AZURE}/runs/model",
        f"{AZURE}/container",
        AZURE,
        "abfss://account.blob.core.windows.net/container/model?credential_kind=anonymous",
        "abfs://account@127.0.0.1:10000/container/model?enable_tls=false",
        "gs://anonymous@bucket/my%20model",
        "s3://bucket/100%25/date=2020?region=us-east-1&endpoint_override=127.0.0.1:9000",
    ],
)
def test_an_address_round_trips(address):
    directory = Directory(address)
    assert str(directory) == address
    for derived in (directory / "a b", directory.get_sibling(".review")):
        reopened = Directory(str(derived))
        assert reopened.path == derived.path
        assert reopened.filesystem.equals(directory.filesystem)


@pytest.mark.parametrize(
    ("address", "advice"),
    [
        (f"{AZURE}/model?sv=2024&sig=hun/ter2", "AZURE_STORAGE_SAS_TOKEN"),
        ("abfs://container:hunter2@account.dfs.core.windows.net/model", "AZURE_STORAGE_SAS_TOKEN"),
        ("s3://id:hun/ter2@runs/model", "AWS_SECRET_ACCESS_KEY"),
        ("s3://id:hun/ter2@runs", "AWS_SECRET_ACCESS_KEY"),
        ("s3://id:123/hunter2@runs/model?region=us-east-1", "AWS_SECRET_ACCESS_KEY"),
        ("s3://runs/model?region=us-east-1&session_token=hunter2", "AWS_SECRET_ACCESS_KEY"),
        ("s3://runs/model?region=us-east-1&endpoint_override=user:hunter2@127.0.0.1", "AWS_SECRET_ACCESS_KEY"),
        ("https://127.0.0.1/facts.csv?X-Amz-Signature=hunter2", "environment variables"),
        ("unknown://hunter2@127.0.0.1/facts.csv?code=hunter2", "Cannot open unknown://127.0.0.1/"),
    ],
)
@pytest.mark.parametrize("open_address", [Directory, resolve_persistent_file])
def test_a_secret_in_an_address_is_rejected_and_not_printed(address, advice, open_address):
    with pytest.raises(InputError, match=advice) as error:
        open_address(address)
    assert "hun" not in str(error.value)
    assert "ter2" not in str(error.value)


def test_a_sas_token_from_the_environment_reaches_workers_but_no_string(monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", "sv=2024&sig=hunter2")
    directory = pickle.loads(pickle.dumps(Directory(f"{AZURE}/model")))
    assert str(directory) == f"{AZURE}/model"
    assert directory.filesystem.__reduce__()[1][0]["sas_token"].endswith("sv=2024&sig=hunter2")


def test_an_address_without_a_bucket_is_rejected():
    with pytest.raises(InputError, match="names no bucket"):
        Directory("s3://?region=us-east-1")


@pytest.mark.parametrize("address", [f"{AZURE}/facts.csv?sv=2024&sig=hunter2", "s3://id:hunter2@runs/facts.csv"])
def test_a_secret_is_not_printed_where_only_a_local_file_is_accepted(address, kgc, stored_models, tmp_path):
    result = kgc("score", stored_models / "kermit", address, "--out", tmp_path / "scored.csv")
    assert result.code == 2
    assert "facts.csv" in result.err
    assert "hunter2" not in result.err
