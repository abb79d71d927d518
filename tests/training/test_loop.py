"""The training loop: resuming, precision, the schedule, budgets and checkpoints."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kgc_ray.errors import ModelError
from kgc_ray.models.kermit.enrichment import Enrichment
from kgc_ray.models.kermit.fit import build_task
from kgc_ray.pipeline.recipe import read_overrides, resolve_recipe
from kgc_ray.storage import Directory
from kgc_ray.training import hardware, loop
from kgc_ray.training.distributed_context import DistributedContext
from kgc_ray.training.settings import TrainingSettings
from tests.helpers import QUICK_KERMIT, make_random_graph


def train_kermit(graph, directory, interrupt_step=None, **overrides):
    settings = resolve_recipe(read_overrides(None, QUICK_KERMIT | overrides)).kermit
    context = DistributedContext.from_process_group()
    task = build_task(graph, Enrichment.empty(), settings, 0, context)
    steps = []

    def record_step(module, arguments):
        if arguments[0] == interrupt_step:
            raise KeyboardInterrupt
        steps.append(arguments[0])

    task.register_forward_pre_hook(record_step)
    state = loop.train_task(task, settings.training, 0, context, Directory(directory))
    return task.state_dict(), state, steps


def test_resumed_run_equals_an_uninterrupted_one(tmp_path):
    graph = make_random_graph(0, facts=100)
    overrides = {"epochs": 2, "batch_size": 40, "dropout": 0.1}
    weights, state, steps = train_kermit(graph, tmp_path / "uninterrupted", **overrides)
    for interrupt_step in (3, 5):
        with pytest.raises(KeyboardInterrupt):
            train_kermit(graph, tmp_path / "interrupted", interrupt_step, **overrides)
    resumed_weights, resumed_state, resumed_steps = train_kermit(graph, tmp_path / "interrupted", **overrides)

    assert resumed_steps == steps[5:]
    assert resumed_state == state
    torch.testing.assert_close(resumed_weights, weights, rtol=0, atol=0)


@pytest.mark.parametrize("overrides", [{"activation_gib": 0}, {"precision": "bf16"}, {"precision": "fp16"}])
def test_gradient_caching_and_mixed_precision_match_the_default_loss(tmp_path, overrides):
    graph = make_random_graph(0, facts=30)
    _, expected, _ = train_kermit(graph, tmp_path / "expected", batch_size=16)
    _, actual, _ = train_kermit(graph, tmp_path / "actual", batch_size=16, **overrides)
    assert actual.best.loss == pytest.approx(expected.best.loss, rel=0.1 if "precision" in overrides else 1e-5)
    assert (actual.best.loss != expected.best.loss) == ("precision" in overrides)


class LinearTask(loop.TrainingTask):
    """One weight that each step decreases by about the learning rate. The metric peaks at `optimum`."""

    steps_per_epoch = 2

    def __init__(self, optimum=0.0, gradient=1.0):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.optimum = optimum
        self.gradient = gradient
        self.validated_weights = []

    def forward(self, step):
        return self.weight.sum() * self.gradient

    def compute_validation_metric(self):
        self.validated_weights.append(self.weight.item())
        return -abs(self.weight.item() - self.optimum)

    def estimate_flops(self):
        return 100.0, 200.0


def train_linear_task(task, directory, **settings):
    context = DistributedContext.from_process_group()
    return loop.train_task(task, TrainingSettings(learning_rate=1, **settings), 0, context, Directory(directory))


def test_learning_rate_warms_up_and_decays_linearly(tmp_path):
    class RecordingTask(LinearTask):
        def create_optimizer(self, settings):
            optimizer = super().create_optimizer(settings)
            optimizer.register_step_pre_hook(lambda *_: learning_rates.append(optimizer.param_groups[0]["lr"]))
            return optimizer

    learning_rates = []
    train_linear_task(RecordingTask(), tmp_path, epochs=3, warmup_share=1 / 3)
    assert learning_rates == [0.5, 1, 0.8, 0.6, 0.4, 0.2]


def test_the_best_weights_by_validation_are_kept(tmp_path):
    task = LinearTask(optimum=-3.4)
    state = train_linear_task(task, tmp_path, epochs=5)
    assert state.best.step == 4
    assert task.weight.item() == task.validated_weights[1] != task.validated_weights[-1]


def test_time_budget_sets_a_step_count_that_a_resumed_run_keeps(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "estimate_training_flops", lambda device, dtype: 40.0)
    assert train_linear_task(LinearTask(), tmp_path, epochs=99, time_budget="1m").total_steps == (2400 - 400) // 200
    monkeypatch.setattr(hardware, "estimate_training_flops", lambda device, dtype: 4000.0)
    assert train_linear_task(LinearTask(), tmp_path, epochs=99, time_budget="1m").total_steps == 10


def test_cached_throughput_is_replaced_only_by_a_much_higher_one(monkeypatch, tmp_path):
    monkeypatch.setenv("KGC_CACHE", str(tmp_path))
    measurements = iter([50, 100, 110, 60])
    monkeypatch.setattr(hardware, "measure_matmul_flops", lambda device, dtype: next(measurements))
    estimates = [hardware.estimate_training_flops(torch.device("cpu"), torch.float32) for _ in range(4)]
    assert [estimate / estimates[0] for estimate in estimates] == [1, 2, 2, 2]


def test_step_has_no_operation_that_synchronizes_with_the_device():
    class OperationRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            operations.add(operation)
            return operation(*arguments, **options or {})

    settings = resolve_recipe(read_overrides(None, QUICK_KERMIT | {"dropout": 0.1})).kermit
    operations = set()
    task = build_task(make_random_graph(0), Enrichment.empty(), settings, 0, DistributedContext.from_process_group())
    with OperationRecorder():
        task.to(hardware.get_default_device()).train()(0).backward()
    assert len(operations) > 20
    synchronizing_tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert not [operation for operation in operations if synchronizing_tags & set(operation.tags)]


def test_non_finite_loss_raises_before_a_checkpoint_is_saved(tmp_path):
    with pytest.raises(ModelError, match="not finite at step 1"):
        train_linear_task(LinearTask(gradient=torch.nan), tmp_path)
    assert not Directory(tmp_path).list_files()


def test_truncated_checkpoint_raises_an_error_with_its_path(tmp_path):
    train_linear_task(LinearTask(), tmp_path)
    path = tmp_path / "latest.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ModelError, match=r"latest\.safetensors is damaged"):
        train_linear_task(LinearTask(), tmp_path)
