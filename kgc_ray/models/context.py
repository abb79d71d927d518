"""What the pipeline gives a method's training function: `TrainingContext` and the interfaces of its fields."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Protocol

from pydantic import BeforeValidator, Field, NonNegativeInt

from kgc_ray.settings import Settings
from kgc_ray.training.settings import Duration

if TYPE_CHECKING:
    from kgc_ray.graph.facts import Facts
    from kgc_ray.graph.graph import Graph, SplitGraph
    from kgc_ray.llm.settings import LlmConfig
    from kgc_ray.llm.stage import Prompts
    from kgc_ray.models.kermit.enrichment import Enrichment
    from kgc_ray.runner import Runner
    from kgc_ray.scorer import Scorer
    from kgc_ray.storage import Directory

Overrides = dict[str, Any]  # setting values by dotted name, such as {"kermit.training.epochs": 3}


def _parse_names(names: object) -> object:
    """Split a string of `--set` at its commas, and return any other value as it is."""
    return [name.strip() for name in names.split(",") if name.strip()] if isinstance(names, str) else names


class BaseRecipe(Settings):
    """The settings that every method has. The pipeline's `Recipe` adds one group of settings per method."""

    method: str
    seed: NonNegativeInt = Field(default=0, description="Seed of every random draw in training.")
    time_budget: Duration = Field(
        default=None, description="Approximate training time, in seconds or like `90s`, `60m` or `2h`."
    )
    needs_llm: bool = Field(default=False, description="Whether to reject a run that has no LLM text.")
    target_relations: Annotated[tuple[str, ...], BeforeValidator(_parse_names)] = Field(
        default=(),
        description="Ids or names of the relations to train for and report on, as a list or separated by commas. "
        "Empty: all relations.",
    )

    def get_group[S: Settings](self, settings_class: type[S]) -> S:
        """Return the top-level group of settings whose class is `settings_class`."""
        return {type(group): group for _, group in self}[settings_class]


class Finalizer(Protocol):
    """The steps that need the test facts, which a method may not read. Picklable, so a worker can run them."""

    def precompute_embeddings(self, scorer: "Scorer") -> None:
        """Fill the embedding caches of `scorer` for every graph that the saved model will be bound to."""

    def finalize_model(
        self,
        scorer: "Scorer",
        training_record: dict[str, Any],
        max_test_facts: int | None = None,
        calibration_queries: int | None = None,
        *,
        max_validation_facts: int | None = None,
        folds: Sequence[tuple["Scorer", "Facts"]] = (),
    ) -> None:
        """Calibrate `scorer`, evaluate it on the test facts, and write the model directory.

        `scorer` must be bound to the context's `graph.train`. `training_record` becomes the manifest's `training`.
        `max_test_facts` and `calibration_queries` limit the sizes of the two samples. With `max_validation_facts`, the
        validation MRR of such a sample is logged and recorded. `folds` are scorers that were fitted without some of
        the training facts, each with those facts: they and validation give the manifest's `cross_validation`.
        """


class LlmClient(Protocol):
    """Sends a batch of prompts to an LLM, through the run's response cache and within its `--max-calls`."""

    def __call__(self, llm: "LlmConfig", prompts: "Prompts", label: str, /) -> tuple[list[str | None], Any]:
        """Return each prompt's response as JSON, or None if it failed, and the request statistics."""


@dataclass(frozen=True)
class PretrainedModel:
    """A stored model that a run reuses, and how its training data relates to the run's graph."""

    method: str
    scorer: "Scorer"  # bound to the graph in its own model directory
    has_same_graph: bool  # it was trained on exactly this graph, and has not been updated since
    leaked_fact_counts: dict[str, int]  # held-out facts that it was trained on, by split; splits without a leak omitted


@dataclass(frozen=True)
class TrainingContext:
    """The inputs of `Method.train`. Not picklable, because of `runner`: pass workers the fields that they need."""

    graph: "SplitGraph"  # training and validation facts, without the entities and relations that only test facts have
    target_indices: tuple[int, ...]  # of the target relations, to which `graph.valid` is restricted; empty for all
    encoding_graph: "Graph"  # the same training facts with every entity and relation, for encoding their text
    refit_graph: "SplitGraph | None"  # all facts as training facts; None unless `Method.requests_refit` is true
    test_fact_count: int
    recipe: BaseRecipe
    runner: "Runner"
    work_directory: "Directory"  # for checkpoints; an interrupted run with the same data and settings finds them
    finalizer: Finalizer
    enrichment: "Enrichment"  # LLM text from `--llm`, `--enrichment` or the model that is trained again; may be empty
    llm: "LlmConfig | None"  # `--llm`; None if the method sets `uses_enrichment`
    llm_cache_directory: "Directory"
    create_llm_client: Callable[[], LlmClient]
    load_pretrained_model: Callable[[str], PretrainedModel]  # takes the path of a model directory
