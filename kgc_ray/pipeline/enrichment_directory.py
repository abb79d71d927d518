"""The output directory of `kgc enrich`: a manifest, editable relation phrases, descriptions and the response cache."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, Field, PositiveInt, ValidationError

from kgc_ray.errors import InputError
from kgc_ray.io.columns import Header
from kgc_ray.io.delimited import read_rows
from kgc_ray.io.writers import write_rows
from kgc_ray.llm.schemas import has_words
from kgc_ray.models.kermit.enrichment import PREDICTED_TEXT_SCHEMA, RELATION_PHRASES_SCHEMA, Enrichment
from kgc_ray.models.kermit.prompts import is_usable_prediction
from kgc_ray.models.kermit.settings import EnrichmentSettings
from kgc_ray.pipeline.llm_client import RequestStats
from kgc_ray.progress import log
from kgc_ray.storage import Directory, check_format_version

FORMAT_VERSION = 1
MAX_FAILURE_FRACTION = 0.05  # of the prompts, for a run to count as complete
_MAX_IGNORED_FAILURES = 5  # never count as many failures, however small the graph
_MANIFEST = "enrichment.json"
_PHRASES_FILE = "wording.tsv"
_DESCRIPTIONS_FILE = "descriptions.parquet"
_CACHE_DIRECTORY = "replies"

PhrasesByRelation = dict[str, tuple[str, str]]  # relation id: phrase, inverse


class EnrichmentReport(BaseModel):
    """The result of an enrichment run: request counts for its relations and for its queries."""

    llm: str = Field(description="The LLM's name, as `BACKEND:MODEL`.")
    settings: EnrichmentSettings = Field(description="The settings from which the prompts were built.")
    complete: bool = Field(
        default=False,
        description=f"Whether each stage has no missing prompt and at most {MAX_FAILURE_FRACTION:.0%} failures.",
    )
    relations: RequestStats = Field(default=RequestStats(), description="Counts for the relation phrases.")
    queries: RequestStats = Field(default=RequestStats(), description="Counts for the answer descriptions.")

    @property
    def has_many_failures(self) -> bool:
        """Whether enough queries failed for the command to exit with an error."""
        return self.queries.failed > max(MAX_FAILURE_FRACTION * self.queries.prompts, _MAX_IGNORED_FAILURES)


class _Manifest(EnrichmentReport):
    format_version: PositiveInt
    written_wording: PhrasesByRelation = {}  # as generated; a row that differs is a user's edit


class EnrichmentDirectory:
    """Reads and writes the files of an enrichment directory, which need not exist yet."""

    def __init__(self, directory: Directory) -> None:
        self.directory = directory
        self.cache_directory = directory / _CACHE_DIRECTORY
        self._manifest = self._read_manifest()

    @property
    def report(self) -> EnrichmentReport | None:
        """The stored report, or None if there is no manifest."""
        return self._manifest

    @property
    def has_descriptions(self) -> bool:
        """Whether the descriptions file exists."""
        return self.directory.has_file(_DESCRIPTIONS_FILE)

    @property
    def generated_phrases(self) -> PhrasesByRelation:
        """The LLM's phrases by relation id. One with no words is blank."""
        return self._remove_wordless_phrases(self._manifest.written_wording) if self._manifest else {}

    def read_edited_phrases(self) -> PhrasesByRelation:
        """Return the nonblank rows of the phrases file that differ from what the LLM generated."""
        generated = self.generated_phrases
        return {id_: row for id_, row in self._read_phrases().items() if any(row) and row != generated.get(id_)}

    def write_report(self, report: EnrichmentReport, generated_phrases: PhrasesByRelation) -> None:
        """Write the manifest, with `report` and the phrases that the LLM generated."""
        manifest_fields = {"format_version": FORMAT_VERSION, "written_wording": generated_phrases}
        self._manifest = _Manifest.model_validate(dict(report) | manifest_fields)
        self.directory.write_json(_MANIFEST, self._manifest.model_dump(mode="json"))

    def write_phrases(self, phrases_by_relation: PhrasesByRelation) -> None:
        """Write the phrases file, which users may edit."""
        with self.directory.write_atomically(_PHRASES_FILE) as temporary_path:
            write_rows(temporary_path, make_phrase_table(phrases_by_relation))

    def write_descriptions(self, descriptions: pa.Table) -> None:
        """Write the table `descriptions`, with one row for each query."""
        with self.directory.write_atomically(_DESCRIPTIONS_FILE) as temporary_path:
            pq.write_table(descriptions, temporary_path, compression="zstd")

    def read(self) -> Enrichment:
        """Return the relations' phrases and the descriptions, without the LLM's texts that have no words."""
        if not self.has_descriptions:
            raise InputError(
                f"{self.directory} has no {_DESCRIPTIONS_FILE}. "
                "Run `kgc enrich` with this directory as --out, until it completes."
            )
        try:
            descriptions = (
                pq.ParquetFile(pa.BufferReader(self.directory.read_bytes(_DESCRIPTIONS_FILE)))
                .read()
                .cast(PREDICTED_TEXT_SCHEMA)
            )
        except (pa.ArrowException, ValueError) as error:
            raise InputError(
                f"{self.directory}/{_DESCRIPTIONS_FILE} is damaged ({error}). Run `kgc enrich` to rebuild it."
            ) from None
        is_usable = [is_usable_prediction(text or "") for text in descriptions["text"].to_pylist()]
        if not all(is_usable):
            log.warning(
                f"{is_usable.count(False):,} of {len(descriptions):,} descriptions in {self.directory} "
                "have no words and are ignored. Run `kgc enrich` again to replace them."
            )
            descriptions = descriptions.filter(pa.array(is_usable))
        return Enrichment(make_phrase_table(self._read_phrases()), descriptions)

    def _remove_wordless_phrases(self, phrases_by_relation: PhrasesByRelation) -> PhrasesByRelation:
        """Return `phrases_by_relation` with a blank for each phrase that has no words, unless the user wrote it."""
        generated = self._manifest.written_wording if self._manifest else {}

        def filter_phrase(relation_id: str, phrase: str) -> str:
            return phrase if has_words(phrase) or phrase not in generated.get(relation_id, ()) else ""

        return {
            id_: (filter_phrase(id_, row[0]), filter_phrase(id_, row[1])) for id_, row in phrases_by_relation.items()
        }

    def _read_manifest(self) -> _Manifest | None:
        if not self.directory.has_file(_MANIFEST):
            return None
        content = self.directory.read_json(_MANIFEST)
        check_format_version(self.directory, content, FORMAT_VERSION)
        try:
            return _Manifest.model_validate(content)
        except ValidationError:
            raise InputError(
                f"{self.directory}/{_MANIFEST} is damaged. Delete it; cached responses are kept."
            ) from None

    def _read_phrases(self) -> PhrasesByRelation:
        if not self.directory.has_file(_PHRASES_FILE):
            return {}
        with TemporaryDirectory() as temporary_directory:
            rows = read_rows(self.directory.download_file(_PHRASES_FILE, Path(temporary_directory)))
        header = Header.find(rows, {name: [name] for name in RELATION_PHRASES_SCHEMA.names})
        indices = header.indices
        if len(indices) < len(RELATION_PHRASES_SCHEMA):
            raise InputError(
                f"{self.directory}/{_PHRASES_FILE}, line 1: the header must name relation, phrase and inverse. "
                "If this file does not hold relation phrases, choose another directory."
            )
        body = header.body
        ids, phrases, inverses = (body.get_column(index).to_pylist() for index in indices.values())
        return self._remove_wordless_phrases(dict(zip(ids, zip(phrases, inverses, strict=True), strict=True)))


def make_phrase_table(phrases_by_relation: PhrasesByRelation) -> pa.Table:
    """Return `phrases_by_relation` as a table (relation, phrase, inverse)."""
    rows = [
        dict(zip(RELATION_PHRASES_SCHEMA.names, (id_, *row), strict=True)) for id_, row in phrases_by_relation.items()
    ]
    return pa.Table.from_pylist(rows, RELATION_PHRASES_SCHEMA)
