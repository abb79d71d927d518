"""No command's --out loses a user's edits or an unrelated file, and a rerun needs no option."""

import shutil

import boto3
import pytest
from moto.server import ThreadedMotoServer

from benchmarks.serving import find_free_port
from kgc_ray.errors import SettingsError
from kgc_ray.pipeline.output_file import OutputFile
from kgc_ray.storage import Directory
from tests.helpers import CHECKOUT, make_s3_environment

FACTS = b"head,relation,tail\na,r,b\n"
SUGGESTIONS = b"head,relation,tail,probability,known\na,r,b,0.9,False\na,r,c,0.8,False\n"
COMMANDS = {
    "discover": ("discover {model} --top 3 --max-queries 3", ".csv .tsv .jsonl .parquet .nt"),
    "score": ("score {model} {inputs}/facts.csv", ".csv"),
    "predict": ("predict {model} --queries {inputs}/queries.csv", ".csv .jsonl .parquet"),
    "export": ("export {model}", ".csv .jsonl .parquet"),
    "report": ("report {model} --sample 2", ".html"),
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    shutil.unpack_archive(CHECKOUT / "tests/stored/format-1.zip", directory)
    (directory / "facts.csv").write_text("head,relation,tail\nnew,near farm,new\n")
    (directory / "queries.csv").write_text("head,relation,tail\nnew,near farm,\n")
    return directory


@pytest.fixture
def run_command(kgc, inputs):
    def run(command, out, *options, model=inputs / "fused"):
        return kgc(*COMMANDS[command][0].format(model=model, inputs=inputs).split(), "--out", out, *options)

    return run


@pytest.fixture(params=["disk", "bucket"])
def directory(request, tmp_path, monkeypatch):
    if request.param == "disk":
        yield Directory(tmp_path)
        return
    port = find_free_port()
    for name, value in make_s3_environment(port).items():
        monkeypatch.setenv(name, value)
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    boto3.session.Session().client("s3").create_bucket(Bucket="outputs")
    yield Directory(f"s3://outputs/{tmp_path.name}")
    server.stop()


def write_output(directory, content):
    with OutputFile(f"{directory}/out.csv").open_for_writing() as path:
        path.write_bytes(content)


def read_backups(directory):
    return {directory.read_bytes(name) for name in directory.list_files() if name.endswith(".bak")}


@pytest.mark.parametrize(
    ("command", "suffix"), [(name, suffix) for name, (_, suffixes) in COMMANDS.items() for suffix in suffixes.split()]
)
def test_rerun_accepts_output_without_recorded_checksums(run_command, command, suffix, tmp_path):
    assert run_command(command, tmp_path / f"out{suffix}").code == 0
    copy = shutil.copy(tmp_path / f"out{suffix}", tmp_path / f"copy{suffix}")
    assert run_command(command, copy).code == 0
    assert copy.read_bytes() == (tmp_path / f"out{suffix}").read_bytes()
    assert not read_backups(Directory(tmp_path))


@pytest.mark.parametrize("command", COMMANDS)
def test_command_backs_up_an_edited_output(run_command, command, tmp_path, logs):
    out = tmp_path / f"out{COMMANDS[command][1].split()[0]}"
    run_command(command, out)
    original = out.read_bytes()
    out.write_bytes(edited := original + b"checked by hand\n")
    assert run_command(command, out).code == 0
    [backup] = tmp_path.glob("*.bak")
    assert (out.read_bytes(), backup.read_bytes()) == (original, edited)
    assert str(backup) in logs()


@pytest.mark.parametrize("command", COMMANDS)
def test_command_rejects_an_unrelated_file(run_command, command, inputs, tmp_path):
    out = tmp_path / f"facts{COMMANDS[command][1].split()[0]}"
    out.write_bytes(FACTS)
    # A missing model shows that --out is checked first. `predict` loads the model for its --candidates.
    result = run_command(command, out, model=inputs / ("fused" if command == "predict" else "missing"))
    assert result.code == 2
    assert f"--out {out} exists" in result.err
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [FACTS]


def test_discover_replaces_its_unmodified_output(run_command, directory):
    for top in (3, 1):
        assert run_command("discover", f"{directory}/out.csv", "--top", top).code == 0
        assert len(directory.read_bytes("out.csv").splitlines()) == top + 1
    assert not read_backups(directory)


@pytest.mark.parametrize("has_checksums", [True, False])
def test_every_edit_keeps_its_own_backup(directory, has_checksums):
    edits = {
        SUGGESTIONS.replace(b"known\n", b"known,accepted\n"),
        SUGGESTIONS.replace(b"a,r,c,0.8,False\n", b""),
        SUGGESTIONS.decode().replace(",", ";").replace("False", "FALSE").encode("utf-16"),
    }
    write_output(directory, SUGGESTIONS)
    for edit in edits:
        directory.write_bytes("out.csv", edit)
        if not has_checksums:
            directory.delete_file(".out.csv.kgc-checksums")
        write_output(directory, SUGGESTIONS)
    assert (directory.read_bytes("out.csv"), read_backups(directory)) == (SUGGESTIONS, edits)


def test_a_file_saved_during_the_work_is_backed_up(directory):
    with OutputFile(f"{directory}/out.csv").open_for_writing() as path:
        path.write_bytes(SUGGESTIONS)
        directory.write_bytes("out.csv", FACTS)
    assert (directory.read_bytes("out.csv"), read_backups(directory)) == (SUGGESTIONS, {FACTS})


def test_an_empty_file_is_replaced(directory):
    directory.write_bytes("out.csv", b"")
    write_output(directory, SUGGESTIONS)
    assert (directory.read_bytes("out.csv"), read_backups(directory)) == (SUGGESTIONS, set())


@pytest.mark.parametrize(
    ("existing", "out", "message"),
    [("a.csv", "a.csv", "exists"), ("a.parquet", "a.parquet", "exists"), ("a.csv/part", "a.csv", "is a directory")],
)
def test_an_unrelated_path_is_rejected(directory, existing, out, message):
    directory.write_bytes(existing, FACTS)
    with pytest.raises(SettingsError, match=message):
        OutputFile(f"{directory}/{out}")
    assert directory.read_bytes(existing) == FACTS


@pytest.mark.parametrize("directory", ["bucket"], indirect=True)
@pytest.mark.parametrize("command", COMMANDS)
def test_an_address_may_end_in_options(run_command, command, directory):
    name = f"out{COMMANDS[command][1].split()[0]}"
    assert run_command(command, f"{directory}/{name}?region=us-east-1").code == 0
    assert directory.has_file(name)
