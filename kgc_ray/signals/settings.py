"""One settings class for each configurable signal. They are apart from the signals so that a recipe needs no torch."""

from typing import Self

from pydantic import Field, PositiveInt

from kgc_ray.settings import Settings


class SignalSettings(Settings):
    """The settings of one signal."""

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Return this class's fields of `settings`, with the default for each field that `settings` lacks."""
        return cls.model_validate(settings.model_dump(include=set(cls.model_fields)))


class PathRuleSettings(SignalSettings):
    """Settings of the `paths` signal."""

    longest_path: int = Field(default=4, ge=1, le=6, description="Maximum number of facts in the body of a path rule.")


class EmbeddingSettings(SignalSettings):
    """Settings of the `embedding` and `temporal-embedding` signals."""

    embedding_width: int | None = Field(
        default=None,
        ge=2,
        multiple_of=2,
        description="Real dimensions of a ComplEx embedding. Unset: 384; 256 on a temporal graph; 128 with fewer than "
        "5 facts per entity; and fewer if the entity table would exceed 2^27 values.",
    )
    embedding_epochs: PositiveInt | None = Field(
        default=None,
        description="Training epochs of ComplEx. Unset: 16 above 256 dimensions and otherwise 10, clipped to "
        "300-6,000 steps and multiplied by the effort.",
    )
    embedding_penalty: float = Field(default=0.04, ge=0, description="Weight of the N3 regularizer of `embedding`.")
    temporal_penalty: float = Field(
        default=0.005, ge=0, description="Weight of the N3 regularizer of `temporal-embedding`."
    )
    relation_loss: float = Field(
        default=0.5, ge=0, description="Weight of the relation prediction loss of `embedding`."
    )


class PropertySettings(SignalSettings):
    """Settings of the `properties` signal."""

    use_restating_properties: bool = Field(
        default=False,
        description="Use a property even for a relation that it restates. That helps to predict the facts of new "
        "entities, but inflates the relation's validation and test metrics.",
    )


class StructureSettings(PropertySettings, EmbeddingSettings, PathRuleSettings):
    """The recipe group `fusion.structure`: the union of the signals' settings."""
