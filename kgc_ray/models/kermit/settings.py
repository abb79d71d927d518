"""The settings of KERMIT and of its LLM enrichment."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from kgc_ray.settings import Settings
from kgc_ray.training.settings import TrainingSettings


class KermitTraining(TrainingSettings):
    """The training loop's settings for KERMIT."""

    activation_gib: float | None = Field(
        default=None,
        ge=0,
        description="Memory for each worker's activations, in GiB. It bounds the chunk size (to at least 512 tokens on "
        "a GPU), and a larger batch uses gradient caching. If unset, it follows the device's memory: 40% on a GPU. "
        "A resumed run may change it, which changes only the dropout masks.",
    )
    validation_facts: PositiveInt = Field(
        default=2_000, description="Validation facts sampled to select the best weights and the proximity bonus."
    )


class KermitSettings(Settings):
    """KERMIT's encoders, inputs, loss and proximity bonus. The defaults suit a CPU."""

    encoder: str = Field(
        default="sentence-transformers/all-MiniLM-L6-v2",
        description="Checkpoint that initializes both encoders: a Hugging Face name or a directory, with safetensors "
        "weights.",
    )
    dropout: float = Field(default=0.0, ge=0, lt=1, description="Dropout on the encoders' hidden states.")
    attention_dropout: float = Field(
        default=0.0,
        ge=0,
        lt=1,
        description="Dropout on attention weights. On a GPU, a value above 0 disables the padding-free kernel.",
    )
    compile: bool = Field(
        default=False, description="Apply `torch.compile` to the part of each layer after attention, in training."
    )

    entity_tokens: PositiveInt = Field(default=24, description="Token budget of an entity's name and description.")
    relation_tokens: PositiveInt = Field(
        default=24, description="Token budget of a relation phrase. A longer one loses its middle tokens."
    )
    predicted_tokens: PositiveInt = Field(default=32, description="Token budget of a query's LLM-predicted text.")
    layout: Literal["sep", "space", "predicted-only"] = Field(
        default="sep",
        description="Query layout. `sep` puts `[SEP]` before the predicted text, `space` omits it, and "
        "`predicted-only` encodes nothing but that text.",
    )
    neighbours: NonNegativeInt = Field(
        default=0,
        description="Maximum neighbour names appended to an entity's text, within `entity_tokens`. In training, the "
        "list omits every pair that the batch trains on.",
    )

    predicted_text: bool = Field(default=True, description="Use the LLM's predicted texts, where they exist.")
    predicted_text_dropout: float = Field(
        default=0.2,
        ge=0,
        le=1,
        description="Fraction of training queries whose predicted text is dropped, so the model also works without it.",
    )
    llm_inverses: bool = Field(
        default=True,
        description='Use the LLM\'s inverse phrases. If false, an inverse is "inverse" and the relation phrase.',
    )

    temperature: PositiveFloat = Field(default=0.05, description="Temperature of the contrastive loss.")
    margin: float = Field(default=0.02, ge=0, description="Margin subtracted from a positive's cosine in the loss.")
    positives: Literal["all", "single"] = Field(
        default="all",
        description="`all` makes every in-batch answer of a query a positive. `single` gives each query one positive; "
        "its other answers are still not negatives.",
    )
    answers_per_query: PositiveInt = Field(
        default=8,
        description="Maximum answers grouped with one copy of a query in a batch. Each copy has the same weight, so 1 "
        "is per-fact sampling.",
    )

    hops: int | None = Field(
        default=None,
        ge=0,
        le=10,
        description="Radius of the proximity bonus around the query entity; 0 disables it. If unset, it is chosen by "
        "validation MRR.",
    )
    hop_bonus: float | None = Field(
        default=None,
        ge=0,
        description="Score added to candidates within `hops`; 0 disables it. If unset, it is chosen by validation MRR.",
    )

    training: KermitTraining = Field(default=KermitTraining(), description="Settings of the training loop.")


class EnrichmentSettings(Settings):
    """The prompts that generate KERMIT's relation phrases and predicted texts."""

    examples: int = Field(default=5, ge=0, le=50, description="Training facts in each prompt, as few-shot examples.")
    explanation: bool = Field(
        default=False,
        description="Also request the paper's explanation. It follows the fields that are used, so it only costs "
        "tokens.",
    )
    description_characters: PositiveInt = Field(
        default=600, description="Maximum characters of an entity's description in a prompt."
    )
    query_share: float = Field(
        default=1.0,
        gt=0,
        le=1,
        description="Fraction of the queries to enrich. A larger fraction includes the queries of a smaller one.",
    )
