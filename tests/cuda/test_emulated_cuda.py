"""Every method's CUDA branches, run on emulated devices."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import kgc_ray
from tests.cuda.emulation import emulate_cuda
from tests.helpers import QUICK_FUSED, QUICK_KERMIT, make_graph

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="The other tests use this machine's real GPU.")

# activation_gib is small enough to force activation checkpointing.
KERMIT = QUICK_KERMIT | {"precision": "auto", "max_steps": 2, "batch_size": 16, "neighbours": 1, "activation_gib": 1e-4}
FUSED = QUICK_FUSED | {"effort": 0.05, "train_kermit": False}


@pytest.fixture(scope="module")
def graph():
    entities = [(f"e{index}", f"town {index}", f"a town in region {index % 4}") for index in range(30)]
    steps = {"borders": 1, "faces": 2, "supplies": 3, "follows": 5}
    facts = [(f"e{head}", name, f"e{(head + step) % 30}") for name, step in steps.items() for head in range(30)]
    np.random.default_rng(0).shuffle(facts)
    return make_graph(facts[24:], facts[:16], facts[16:24], entities)


@pytest.fixture(params=["kermit", "cosign", "fused", "fused with kermit"])
def settings(request):
    if request.param == "cosign":
        sizes = {"collector.examples": 8, "generator.examples": 8, "generator.validation_facts": 4, "test_facts": 4}
        return request.getfixturevalue("quick_cosign") | sizes | {"calibration_queries": 8}
    with_kermit = KERMIT | FUSED | {"method": "fused", "train_kermit": True, "without": "embedding,projection"}
    return {"kermit": KERMIT | {"hops": 2, "hop_bonus": 0.05}, "fused": FUSED}.get(request.param, with_kermit)


def test_model_trains_predicts_and_moves_between_devices(graph, settings, tmp_path):
    queries = graph.test[:2].to_queries()[0]
    with emulate_cuda() as mode:
        kgc_ray.train(graph, tmp_path / "model", settings=settings)
        training_operation_count = mode.operation_count
        ranker = kgc_ray.load_model(tmp_path / "model")
        answers = ranker.predict(head="e0", relation="borders", top=2, candidates=["e7", "e8", "e9"]).answers
        new_entity_answers = ranker.predict(head={"name": "a new town"}, relation="borders", top=2).answers
        facts = ranker.discover(2, max_queries=4)
        scorer = ranker.get_scorer("train")
        expected = scorer.score_all(queries).cpu()
        pickled = pickle.dumps(scorer)
    assert 0 < training_operation_count < mode.operation_count
    assert len(answers) == len(new_entity_answers) == len(facts) == 2
    assert {answer.id for answer in answers} < {"e7", "e8", "e9"}
    assert all(0 <= result.probability <= 1 for result in (*answers, *new_entity_answers, *facts))
    if settings.get("train_kermit"):
        assert "kermit" in scorer.signals

    with emulate_cuda(current_index=0):
        torch.testing.assert_close(pickle.loads(pickled).score_all(queries).cpu(), expected)
    cpu_scores = kgc_ray.load_model(tmp_path / "model").get_scorer("train").score_all(queries)
    torch.testing.assert_close(pickle.loads(pickled).score_all(queries), cpu_scores, atol=0.1, rtol=0.05)


def run_in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


FAULTS = {
    "CPU operand": (lambda tensor: tensor + torch.ones(3), "same device"),
    "other GPU": (lambda tensor: tensor + torch.ones(3, device="cuda:0"), "same device"),
    "CPU tensor in a list": (lambda tensor: torch.cat([tensor[1:], torch.ones(3)]), "same device"),
    "CPU module": (lambda tensor: torch.nn.Linear(3, 1)(tensor), "same device"),
    "CPU gather index": (lambda tensor: tensor.gather(0, torch.tensor([0])), "same device"),
    "CUDA index into a CPU tensor": (lambda tensor: torch.ones(3)[tensor.long()], "same device"),
    "CPU generator": (lambda tensor: tensor.normal_(generator=torch.Generator()), "generator"),
    "numpy": (lambda tensor: (tensor * 2).numpy(), "to numpy"),
    "implicit numpy": (np.asarray, "to numpy"),
    "numpy in a thread": (lambda tensor: run_in_thread(tensor.numpy), "to numpy"),
    "pickled tensor": (pickle.dumps, "Pickled a tensor on cuda:1"),
    "pickled module": (lambda tensor: pickle.dumps(torch.nn.Linear(3, 1).cuda()), "Pickled a tensor on cuda:1"),
}


@pytest.mark.parametrize(("fault", "message"), FAULTS.values(), ids=FAULTS)
def test_emulation_raises_on_a_device_fault(fault, message):
    with emulate_cuda(), pytest.raises((RuntimeError, TypeError), match=message):
        fault(torch.ones(3, device="cuda"))


def test_emulation_accepts_what_cuda_accepts():
    with emulate_cuda():
        source = torch.arange(3.0)
        tensor = (source.cuda() * torch.tensor(2.0))[torch.tensor([2, 1])]
        assert (source.device.type, str(tensor.device)) == ("cpu", "cuda:1")
        assert pickle.loads(pickle.dumps(tensor.cpu())).numpy().tolist() == [4, 2]
    assert not torch.cuda.is_available()


def test_recomputation_keeps_the_device_and_the_autocast_dtype():
    calls = []

    def compute_loss(matrix):
        calls.append((matrix.device.type, (matrix @ matrix).dtype))
        return (matrix @ matrix).exp().sum()

    with emulate_cuda():
        matrix = torch.zeros(2, 2, device="cuda", requires_grad=True)
        with torch.autocast("cuda", torch.bfloat16):
            loss = checkpoint(compute_loss, matrix, use_reentrant=False)
        loss.backward()
        assert matrix.grad.is_cuda
    assert calls == [("cuda", torch.bfloat16)] * 2
