"""The options of `kgc serve`, which are also the `args` of a `serve deploy` config."""

from typing import Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from kgc_ray.settings import Settings

TOKEN_VARIABLE = "KGC_TOKEN"  # the environment variable that holds the bearer token
_EXTRA_UPLOADS = 512  # incomplete request bodies that a replica holds beyond `queue`


class ServeSettings(Settings):
    """The settings of one served model."""

    model: str = Field(description="The model directory. A model that is written there later replaces the served one.")
    workers: PositiveInt = Field(default=1, description="Number of replicas, or their minimum with `max_workers`.")
    max_workers: PositiveInt | None = Field(default=None, description="Autoscale up to this many replicas.")
    gpus: NonNegativeFloat | None = Field(
        default=None,
        description="GPUs per replica, at most 1. By default, 1 if the model runs a transformer for each query and "
        "the cluster has a GPU.",
    )
    queue: PositiveInt = Field(
        default=512,
        description="Requests that may wait at a replica, and queries in its waiting batches. Further ones get a 503.",
    )
    allowed_hosts: tuple[str, ...] = Field(default=(), description="Accepted `Host` names, besides loopback.")
    suggestions: str | None = Field(
        default=None, description="A file of facts, or an output of `kgc audit`, to review in the explorer."
    )
    llm: str | None = Field(default=None, description="The LLM for queries that have no stored LLM text.")
    llm_url: str | None = Field(default=None, description="The URL of an OpenAI-compatible server for `llm`.")

    @property
    def max_replicas(self) -> int:
        """The number of replicas under full load."""
        return self.max_workers or self.workers

    @property
    def max_uploads(self) -> int:
        """The number of incomplete request bodies that a replica holds before it evicts the oldest."""
        return self.queue + _EXTRA_UPLOADS

    @model_validator(mode="after")
    def _check_resources(self) -> Self:
        if self.max_workers and self.max_workers < self.workers:
            raise ValueError("max_workers must be at least workers")
        if self.gpus and self.gpus > 1:
            raise ValueError("gpus must be at most 1, since a replica uses at most one GPU")
        return self
