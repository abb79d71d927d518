"""The recipe group `fusion`: the settings of the fused ranker."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from kgc_ray.settings import Settings
from kgc_ray.signals.settings import StructureSettings


class FusionSettings(Settings):
    """A field that is None is chosen from the graph, the hardware and the time budget."""

    without: str = Field(default="", description="Names of signals to exclude, separated by commas.")
    effort: PositiveFloat | None = Field(
        default=None,
        description="Multiplier of the signals' training steps and the combiner's query count. Unset: 1, or the "
        "largest value that fits the time budget. Cross-validation lowers it on a large graph.",
    )
    folds: NonNegativeInt | None = Field(
        default=None,
        le=8,
        description="Number of times that 10% of the training facts are held out, and the signals refitted, for more "
        "combiner examples. Unset: up to 4, by the size of the validation split and the cost of refitting. "
        "Target relations with few facts get 4, of 25% each.",
    )
    shortlist: int = Field(default=200, ge=2, le=2_000, description="Number of candidates that the combiner reranks.")
    text_encoder: str = Field(
        default="sentence-transformers/all-MiniLM-L6-v2",
        description="Name or directory of the frozen text encoder. If `kermit.encoder` is set, that is the default.",
    )
    text_tokens: PositiveInt = Field(
        default=32, description="Maximum number of tokens of an entity's text that the frozen encoder reads."
    )
    train_kermit: bool | Literal["auto"] = Field(
        default="auto",
        description="Whether to train KERMIT as a signal. `auto` does so with a GPU, LLM text or a sufficient time "
        "budget.",
    )
    kermit_model: str | None = Field(
        default=None,
        description="Directory of a trained KERMIT model to use as a signal. It is rejected if it was trained on this "
        "graph's held-out facts.",
    )
    cosign_model: str | None = Field(
        default=None, description="Directory of a COSIGN model, trained on this graph, to use as a signal."
    )
    refit: bool | Literal["auto"] = Field(
        default="auto",
        description="Whether to also fit the signals to the facts of all splits, for queries with context `all`. "
        "`auto` continues the training of the embeddings and the projection; `true` fits every signal from scratch. "
        "Reported metrics are unchanged.",
    )
    structure: StructureSettings = Field(default=StructureSettings(), description="The signals' own settings.")

    @property
    def excluded_signals(self) -> set[str]:
        """The names in `without`."""
        return {name.strip() for name in self.without.split(",")} - {""}
