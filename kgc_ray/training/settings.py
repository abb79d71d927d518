"""Settings of the training loop."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from kgc_ray.settings import Settings

Precision = Literal["auto", "fp32", "bf16", "fp16"]
_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600}


def _parse_duration(duration: object) -> object:
    """Convert a string such as `90s` to seconds, and return any other value unchanged."""
    if not isinstance(duration, str):
        return duration
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smh]?)", duration)):
        raise ValueError(f"expected a duration like 90s, 60m or 2h, got {duration!r}")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]


Duration = Annotated[PositiveFloat | None, BeforeValidator(_parse_duration)]  # in seconds


class TrainingSettings(Settings):
    """The length, optimizer and precision of one network's training."""

    epochs: PositiveInt = Field(default=2, description="Maximum number of passes over the training examples.")
    max_steps: PositiveInt | None = Field(
        default=None, description="Maximum number of optimizer steps. The learning rate schedule is scaled to fit."
    )
    time_budget: Duration = Field(
        default=None,
        description="Target training time, such as `90s`, `60m` or `2h`. It is converted to a maximum step count from "
        "the measured throughput before training starts.",
    )
    batch_size: int = Field(default=512, ge=2, description="Examples per step, summed over all workers.")
    learning_rate: PositiveFloat = Field(
        default=3e-4, description="Peak learning rate, reached by a linear warmup and followed by a linear decay."
    )
    warmup_share: float = Field(default=0.05, ge=0, lt=1, description="Fraction of the steps used for the warmup.")
    weight_decay: float = Field(default=1e-4, ge=0, description="AdamW weight decay, applied to matrices only.")
    max_gradient_norm: PositiveFloat | None = Field(
        default=10.0, description="L2 norm to which the gradient is clipped. `null` disables clipping."
    )
    precision: Precision = Field(
        default="auto",
        description="Autocast precision. `auto` is bf16 where the hardware supports it, and otherwise fp32 on a CPU "
        "and fp16 on a GPU.",
    )

    @classmethod
    def from_step_count(cls, steps: int, batch_size: int, learning_rate: float, **overrides: Any) -> Self:
        """Return settings for exactly `steps` steps in fp32. Half precision does not accelerate a small model."""
        return cls(
            epochs=steps,
            max_steps=steps,
            batch_size=batch_size,
            learning_rate=learning_rate,
            precision="fp32",
            **overrides,
        )
