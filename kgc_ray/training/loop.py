"""The training loop of every neural model, in one process or as one worker of a process group."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR

from kgc_ray.errors import ModelError
from kgc_ray.isolation import preserve_random_state
from kgc_ray.memory import keep_freed_memory
from kgc_ray.progress import create_progress_bar, log
from kgc_ray.storage import Directory
from kgc_ray.training import hardware
from kgc_ray.training.checkpoints import CheckpointStore, RunState, Validation, delete_checkpoints
from kgc_ray.training.distributed_context import DistributedContext
from kgc_ray.training.settings import TrainingSettings

_MIN_CHECKPOINT_COUNT = 10  # a checkpoint is saved at least every `total_steps // _MIN_CHECKPOINT_COUNT` steps
_CHECKPOINT_INTERVAL_SECONDS = 270  # bounds the training time that a failure loses
_MAX_CURVE_POINTS = 100  # bounds the length of the loss curve
_MAX_PENDING_GPU_LOSSES = 20  # bounds the steps between reads of the loss, each of which synchronizes with the GPU


class TrainingTask(torch.nn.Module):
    """A model with its training data. A batch depends only on the seed and the step, so resuming is exact."""

    steps_per_epoch: int
    out_of_memory_hint = "Free some memory, or choose a smaller model."

    def forward(self, step: int) -> torch.Tensor:
        """Return this worker's scalar loss at `step`. The mean over workers is the loss of the global batch."""
        raise NotImplementedError

    def create_optimizer(self, settings: TrainingSettings) -> torch.optim.Optimizer:
        """Return the optimizer: by default AdamW, with no weight decay on biases and other vectors."""
        parameters = list(self.parameters())
        groups = [
            {"params": [tensor for tensor in parameters if tensor.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [tensor for tensor in parameters if tensor.ndim <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, settings.learning_rate, fused=True)

    def compute_validation_metric(self) -> float:
        """Return the validation metric, which must be equal on every worker. Higher is better."""
        raise NotImplementedError

    def estimate_flops(self) -> tuple[float, float]:
        """Return the FLOPs of one step and of one validation, summed over workers."""
        raise NotImplementedError


def train_component(
    task: TrainingTask, settings: TrainingSettings, seed: int, directory: Directory, component_name: str
) -> None:
    """Train a small component of a model in this process, without validation.

    Checkpoints are written to `directory / component_name`, and deleted after the last step.
    """
    context = DistributedContext(0, 1, hardware.get_default_device())
    train_task(task, settings, seed, context, directory / component_name, component_name)
    delete_checkpoints(directory / component_name)


def train_task(
    task: TrainingTask,
    settings: TrainingSettings,
    seed: int,
    context: DistributedContext,
    directory: Directory,
    component_name: str = "",
) -> RunState:
    """Train `task` in place, resuming from a checkpoint in `directory` if there is one, and return the final state.

    The task is validated after each epoch and ends with its best weights. With a `component_name` it is not
    validated, and ends with its last weights.
    """
    device = context.device
    dtype = hardware.resolve_dtype(settings.precision, device)
    should_validate = not component_name
    task.to(device)
    optimizer = task.create_optimizer(settings)
    checkpoints = CheckpointStore(directory, task, optimizer)
    state = checkpoints.restore_latest() or RunState(total_steps=_plan_step_count(task, settings, context, dtype))
    scheduler = _create_scheduler(optimizer, state.step, state.total_steps, settings.warmup_share)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    if state.loss_scaler:
        scaler.load_state_dict(state.loss_scaler)
    model = task if context.world_size == 1 else DistributedDataParallel(task, gradient_as_bucket_view=True)
    if context.is_rank_zero and not component_name:
        action = f"Resuming at step {state.step:,} of" if state.step else "Training for"
        log.info(
            f"{action} {state.total_steps:,} steps "
            f"({state.total_steps / task.steps_per_epoch:.2g} epochs) of {settings.batch_size:,} examples, in "
            f"{str(dtype).removeprefix('torch.')}, on {context.world_size} {device.type.upper()} worker(s)."
        )

    saved_step = state.step
    saved_time = time.monotonic()
    pending_losses: list[torch.Tensor] = []
    label = f"Training {component_name}".strip()
    with (
        keep_freed_memory(),
        preserve_random_state(device),
        create_progress_bar(label, state.total_steps, "step", initial=state.step, enabled=context.is_rank_zero) as bar,
    ):
        while state.step < state.total_steps:
            task.train()
            _seed_generator(device, [seed, state.step, context.rank])
            with _translate_out_of_memory(task):
                with hardware.autocast(device, dtype):
                    loss = model(state.step)
                scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                if settings.max_gradient_norm:
                    torch.nn.utils.clip_grad_norm_(task.parameters(), settings.max_gradient_norm, foreach=True)
                scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()
            pending_losses.append(loss.detach())
            state.step += 1
            bar.update()

            is_last_step = state.step == state.total_steps
            must_validate = should_validate and (is_last_step or state.step % task.steps_per_epoch == 0)
            is_checkpoint_due = state.step - saved_step >= state.total_steps // _MIN_CHECKPOINT_COUNT
            must_save = must_validate or is_last_step or is_checkpoint_due
            if device.type == "cuda" and not must_save and len(pending_losses) < _MAX_PENDING_GPU_LOSSES:
                continue
            bar.set_postfix_str(f"loss {_record_losses(pending_losses, state, context):.3f}", refresh=False)
            pending_losses.clear()
            if must_validate:
                _run_validation(task, state, context, checkpoints)
            # The workers' clocks differ, so they decide together.
            if must_save or context.all_reduce_sum(time.monotonic() - saved_time > _CHECKPOINT_INTERVAL_SECONDS):
                state.loss_scaler = scaler.state_dict()
                if context.is_rank_zero:
                    checkpoints.save_latest(state)
                saved_step = state.step
                saved_time = time.monotonic()

    if should_validate and state.best.step != state.step:
        checkpoints.restore_best()
    task.eval()
    return state


def _seed_generator(device: torch.device, entropy: list[int]) -> None:
    """Seed only the default generator of `device`. `torch.manual_seed` would also overwrite every other GPU's."""
    set_seed = torch.cuda.manual_seed if device.type == "cuda" else torch.default_generator.manual_seed
    set_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))


@contextmanager
def _translate_out_of_memory(task: TrainingTask) -> Iterator[None]:
    """Raise a `ModelError` with the task's hint in place of an allocation failure on any device."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise ModelError(f"A training step does not fit in memory. {task.out_of_memory_hint}") from None
        raise


def _create_scheduler(
    optimizer: torch.optim.Optimizer, initial_step: int, total_steps: int, warmup_fraction: float
) -> LambdaLR:
    """Return a linear warmup followed by a linear decay, advanced to `initial_step`."""
    warmup_steps = max(1, round(warmup_fraction * total_steps))

    def compute_factor(steps_since_start: int) -> float:
        step = initial_step + steps_since_start
        return min((step + 1) / warmup_steps, (total_steps - step) / (total_steps - warmup_steps + 1))

    return LambdaLR(optimizer, compute_factor)


def _plan_step_count(
    task: TrainingTask, settings: TrainingSettings, context: DistributedContext, dtype: torch.dtype
) -> int:
    """Return the largest step count that `epochs`, `max_steps` and `time_budget` all allow, and at least 1."""
    step_count = settings.epochs * task.steps_per_epoch
    if settings.max_steps is not None:
        step_count = min(step_count, settings.max_steps)
    if settings.time_budget is None:
        return step_count
    flops_per_second = context.broadcast_object(
        hardware.estimate_training_flops(context.device, dtype) if context.is_rank_zero else 0.0
    )
    step_flops, validation_flops = task.estimate_flops()
    reserved_flops = 2 * validation_flops  # for the last validation and the test evaluation
    available_flops = settings.time_budget * flops_per_second * context.world_size - reserved_flops
    return max(1, min(step_count, int(available_flops / (step_flops + validation_flops / task.steps_per_epoch))))


def _record_losses(losses: list[torch.Tensor], state: RunState, context: DistributedContext) -> float:
    """Add `losses`, one per step, to `state`, and return their mean over steps and workers."""
    loss_sum = context.all_reduce_sum(torch.stack(losses).sum()) / context.world_size
    if not math.isfinite(loss_sum):
        raise ModelError(f"The loss is not finite at step {state.step}. Lower learning_rate, and add --force.")
    state.loss_sum += loss_sum
    mean_loss = loss_sum / len(losses)
    state.recent_losses += [mean_loss] * len(losses)
    if len(state.recent_losses) >= state.total_steps / _MAX_CURVE_POINTS:
        state.loss_curve.append((state.step, round(float(np.mean(state.recent_losses)), 5)))
        state.recent_losses.clear()
    return mean_loss


def _run_validation(
    task: TrainingTask, state: RunState, context: DistributedContext, checkpoints: CheckpointStore
) -> None:
    """Append a validation to `state`, and save the weights if they are the best and later steps will change them."""
    task.eval()
    step_count = state.step - (state.validations[-1].step if state.validations else 0)
    validation = Validation(step=state.step, loss=state.loss_sum / step_count, metric=task.compute_validation_metric())
    state.validations.append(validation)
    state.loss_sum = 0.0
    if context.is_rank_zero:
        log.info(f"Step {state.step:,}: loss {validation.loss:.3f}, validation MRR {validation.metric:.4f}.")
        if state.best is validation and state.step < state.total_steps:
            checkpoints.save_best()
