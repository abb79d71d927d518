"""More clients than the queue holds, with a replica killed midway. Every answer is checked against the offline one."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import psutil

import kgc_ray
from benchmarks.enrich_stage import measure_process_tree_gib
from benchmarks.serving import run_server, sample_distinct_queries, send_requests

_INTERVAL_COUNT = 10  # equal intervals of the run, for which throughput and memory are reported
_QUERY_COUNT = 1_000  # distinct queries that the clients cycle through


def run_benchmark(model, seconds, connections, workers):
    """Run `connections` clients for `seconds`, and return status counts, recovery time, throughput and memory."""
    ranker = kgc_ray.load_model(model)
    bodies = sample_distinct_queries(ranker.graph, _QUERY_COUNT)
    expected_scores = [
        {answer.id: answer.score for answer in prediction.answers} for prediction in ranker.predict_many(bodies)
    ]

    def matches_offline(request_index, content):
        """Compare scores by rank and by id, since rounding may swap two nearly tied answers."""
        score_by_id = expected_scores[request_index]
        scores = list(score_by_id.values())
        actual = [(answer["score"], score_by_id.get(answer["id"], scores[-1])) for answer in content["answers"]]
        return len(actual) == len(scores) and np.allclose(actual, np.array(scores)[:, None], atol=2e-3)

    memory_samples = []
    kill_time = None
    with run_server(model, workers=workers) as url, ThreadPoolExecutor() as pool:
        start_time = time.perf_counter()
        future = pool.submit(send_requests, f"{url}/v1/predict", bodies, connections, seconds, matches_offline)
        while not wait([future], timeout=seconds / _INTERVAL_COUNT).done:
            memory_samples.append(round(measure_process_tree_gib(), 2))
            if len(memory_samples) == _INTERVAL_COUNT // 2:
                _kill_replica()
                kill_time = time.perf_counter() - start_time
        responses = future.result()
    success_times = np.array([response.end_time for response in responses if response.status == 200])
    gaps_after_kill = np.diff([kill_time, *success_times[success_times > kill_time]])
    return {
        "statuses": dict(Counter(str(response.status) for response in responses)),
        "wrong_answers": sum(response.status == 200 and not response.value for response in responses),
        "max_gap_seconds_after_kill": round(float(gaps_after_kill.max()), 1),
        "answers_by_tenth": np.histogram(success_times, _INTERVAL_COUNT, (0, seconds))[0].tolist(),
        "gib_by_tenth": memory_samples[:_INTERVAL_COUNT],
    }


def _kill_replica():
    """Kill one Serve replica among this process's descendants."""
    descendants = psutil.Process().children(recursive=True)
    next(process for process in descendants if "ServeReplica" in process.name() + str(process.cmdline())).kill()
