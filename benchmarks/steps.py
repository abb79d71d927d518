"""Timing of training steps."""

import tempfile
import time
from contextlib import suppress

import torch

from kgc_ray.storage import Directory
from kgc_ray.training.distributed_context import DistributedContext
from kgc_ray.training.loop import train_task


class StopBenchmark(Exception):
    """Raised from a callback to end a training loop early."""


class StepTimer:
    """A callback for the start of each step, which raises `StopBenchmark` after timing `step_count` steps.

    It synchronizes with the GPU only at the start and the end of the timed steps.
    """

    def __init__(self, step_count, warm_up_steps=1):
        self._step_count = step_count
        self._step = -warm_up_steps
        self._timestamps = []

    def __call__(self, *args, **kwargs):
        if self._step in (0, self._step_count):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            self._timestamps.append(time.perf_counter())
        if self._step == self._step_count:
            raise StopBenchmark
        self._step += 1

    @property
    def seconds_per_step(self):
        start_time, end_time = self._timestamps
        return (end_time - start_time) / self._step_count


def time_steps(task, training_settings, step_count, warm_up_steps=1):
    """Return the mean seconds per step of `task` in kgc-ray's training loop."""
    timer = StepTimer(step_count, warm_up_steps)
    task.register_forward_pre_hook(timer)
    with tempfile.TemporaryDirectory() as temporary_directory, suppress(StopBenchmark):
        train_task(task, training_settings, 0, DistributedContext.from_process_group(), Directory(temporary_directory))
    return timer.seconds_per_step


def count_batch_tokens(task, step):
    """Return the number of query and entity tokens in a KERMIT task's batch at `step`."""
    return sum(len(tokens.values) for tokens in task.build_inputs(step)[1:])
