"""Training one of COSIGN's T5 modules (collector, organizer or generator) on a runner's workers."""

import time
from functools import partial
from typing import Any

import torch

from kgc_ray.models.context import TrainingContext
from kgc_ray.models.cosign.generator import Generator
from kgc_ray.models.cosign.settings import CosignSettings, T5ModuleSettings
from kgc_ray.models.cosign.t5_module import SCALARS_FILE, T5Module, get_training_dtype
from kgc_ray.progress import log_duration
from kgc_ray.storage import Directory
from kgc_ray.training.checkpoints import delete_checkpoints
from kgc_ray.training.distributed_context import DistributedContext
from kgc_ray.training.loop import train_task

_RECORD_FILE = "training.json"


def train_module(
    context: TrainingContext,
    name: str,
    cls: type[T5Module],
    settings: T5ModuleSettings,
    task_arguments: tuple[Any, ...],
) -> tuple[Directory, dict[str, Any]]:
    """Train a module of class `cls`, unless the work directory has one under `name`.

    `task_arguments` are those of its `build_task`, without the seed. Returns its directory and its training record.
    """
    output_directory = context.work_directory / name
    checkpoint_directory = context.work_directory / f"{name}-checkpoints"
    if not output_directory.has_file(SCALARS_FILE):
        train_worker = partial(
            _train_and_save,
            name,
            cls,
            context.recipe.get_group(CosignSettings),
            settings,
            task_arguments,
            context.recipe.seed,
            checkpoint_directory,
            output_directory,
        )
        with log_duration(f"Training the {name}"):
            context.runner.train(train_worker, checkpoint_directory)
        delete_checkpoints(checkpoint_directory)
    return output_directory, output_directory.read_json(_RECORD_FILE)


def _train_and_save(
    name: str,
    cls: Any,
    cosign_settings: CosignSettings,
    settings: T5ModuleSettings,
    task_arguments: tuple[Any, ...],
    seed: int,
    checkpoint_directory: Directory,
    output_directory: Directory,
) -> None:
    """Runs on every worker. Rank 0 writes the module and its training record."""
    start_time = time.monotonic()
    distributed = DistributedContext.from_process_group()
    module = cls.from_pretrained(cosign_settings, getattr(settings, "layers", None))
    settings = settings.model_copy(update={"time_budget": None})  # the plan has converted it to an example count
    if get_training_dtype(settings.precision, distributed.device) == torch.float32:
        settings = settings.model_copy(update={"precision": "fp32"})
    task = module.build_task(*task_arguments, seed)
    state = train_task(task, settings, seed, distributed, checkpoint_directory, "" if cls is Generator else name)
    if distributed.is_rank_zero:
        record = state.model_dump(include={"total_steps", "validations"})
        with output_directory.publish_contents(SCALARS_FILE) as temporary_path:
            module.save(temporary_path)
            record |= {"workers": distributed.world_size, "seconds": round(time.monotonic() - start_time)}
            Directory(temporary_path).write_json(_RECORD_FILE, record)
