"""The settings of COSIGN. The defaults suit a CPU."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from kgc_ray.settings import Settings
from kgc_ray.training.settings import TrainingSettings

Decoding = Literal["guided", "constrained", "free"]
DEFAULT_CPU_BUDGET_SECONDS = 600  # the time budget without a GPU, unless one is given


class PathSettings(Settings):
    """The search for paths around a query."""

    hops: int = Field(default=4, ge=1, le=6, description="Maximum number of facts in a path.")
    budget: int = Field(
        default=16, ge=1, le=1_024, description="Paths that pruning keeps for a query, each to a distinct candidate."
    )


class T5ModuleSettings(TrainingSettings):
    """The training of one of COSIGN's three T5 models."""

    epochs: PositiveInt = Field(default=1, description="Passes over this model's training examples.")
    batch_size: int = Field(default=16, ge=2, description="Examples per step, summed over all workers.")
    learning_rate: PositiveFloat = Field(
        default=1e-3, description=TrainingSettings.model_fields["learning_rate"].description
    )
    max_gradient_norm: PositiveFloat | None = Field(
        default=1.0, description=TrainingSettings.model_fields["max_gradient_norm"].description
    )
    examples: PositiveInt | Literal["all"] | None = Field(
        default=None, description="Maximum training examples, or `all`. If unset, the time budget decides."
    )
    input_tokens: int = Field(default=128, ge=16, le=2_048, description="Token budget of one encoder input.")


class CollectorSettings(T5ModuleSettings):
    """The T5 that scores each path."""

    batch_size: int = Field(
        default=8, ge=2, description="Queries per step, each with its sampled paths, summed over all workers."
    )
    input_tokens: int = Field(
        default=60, ge=16, le=2_048, description="Token budget of a query and the last fact of one path."
    )
    layers: PositiveInt | None = Field(
        default=2, description="Encoder layers, and decoder layers, kept from the checkpoint. `null` keeps all."
    )
    negatives: PositiveInt = Field(default=4, description="Negative paths sampled for each training query.")
    sharpness: NonNegativeInt = Field(
        default=15, description="Scale λ of the pairwise contrastive loss. 0 leaves only the cross-entropy."
    )
    corrects_rules: bool = Field(
        default=True, description="Add the collector's logit to the rules' log-odds, instead of using it alone."
    )


class OrganizerSettings(T5ModuleSettings):
    """The T5 that is distilled from an LLM to rewrite paths as a passage."""

    epochs: PositiveInt = Field(default=3, description="Passes over the teacher's passages.")
    batch_size: int = Field(default=8, ge=2, description="Passages per step, summed over all workers.")
    passage_tokens: int = Field(default=40, ge=8, le=512, description="Token budget of a passage.")
    share: float = Field(
        default=0.4,
        gt=0,
        le=0.8,
        description="Maximum fraction of the distinct training queries for the organizer. The generator does not train "
        "on them.",
    )


class GeneratorSettings(T5ModuleSettings):
    """The T5 that decodes an answer's label."""

    validation_facts: PositiveInt = Field(
        default=100, description="Validation facts sampled to select the best weights and to measure answer recall."
    )


class CosignSettings(Settings):
    """COSIGN's stages, inputs and decoding."""

    t5: str = Field(
        default="google-t5/t5-small",
        description="Checkpoint that initializes all three models: a Hugging Face name or a directory.",
    )
    context: Literal["collected", "pruned", "none"] = Field(
        default="collected",
        description="Source of a query's paths. `collected` reranks them with the collector, `pruned` keeps the rules' "
        "order, and `none` uses no paths.",
    )
    organize: bool | Literal["auto"] = Field(
        default="auto",
        description="Train the organizer, which needs an LLM. `auto` is true if `--llm` is given and there are paths.",
    )
    answerer: Literal["t5", "llm"] = Field(
        default="t5", description="`t5` trains the generator. `llm` has an LLM score each path's end from 0 to 9."
    )
    kept_paths: int = Field(default=4, ge=1, le=256, description="Maximum paths that the later stages read.")
    least_chance: float = Field(
        default=0.05, ge=0, lt=1, description="Minimum probability of a kept path. The best path is always kept."
    )
    decoding: Decoding = Field(
        default="guided",
        description="`guided` takes a softmax over the label trie's branches, biased by the odds of their entities. "
        "`constrained` uses T5's own probabilities within the trie. `free` may generate text that is no entity.",
    )
    beam: int = Field(default=10, ge=1, le=1_000, description="Beam size. Other entities follow in the fallback order.")
    name_tokens: PositiveInt = Field(default=24, description="Token budget of an entity's name.")
    description_tokens: NonNegativeInt = Field(
        default=20, description="Token budget of the query entity's description."
    )
    t5_dropout: float = Field(default=0.0, ge=0, lt=1, description="Dropout in all three models.")
    test_facts: PositiveInt | Literal["all"] | None = Field(
        default=None, description="Test facts to rank after training, or `all`. If unset, the time budget decides."
    )
    calibration_queries: PositiveInt | None = Field(
        default=None, description="Validation queries to calibrate probabilities on. If unset, the time budget decides."
    )
    paths: PathSettings = Field(default=PathSettings(), description="Settings of the path search.")
    collector: CollectorSettings = Field(default=CollectorSettings(), description="Settings of the collector.")
    organizer: OrganizerSettings = Field(default=OrganizerSettings(), description="Settings of the organizer.")
    generator: GeneratorSettings = Field(default=GeneratorSettings(), description="Settings of the generator.")
