"""Single-query latency, against an empty handler on the same Ray Serve instance."""

import numpy as np

import kgc_ray
from benchmarks.serving import run_server, sample_distinct_queries, send_requests


def run_benchmark(model, queries, rounds):
    """Return latency percentiles over `queries` requests on one connection, and the throughput on 32."""
    bodies = sample_distinct_queries(kgc_ray.load_model(model).graph, queries)
    routes = {"ours": "/v1/predict", "empty": "/empty"}
    latencies = {name: [] for name in routes}
    with run_server(model) as url:
        from ray import serve  # imported after run_server has set Ray's environment variables

        @serve.deployment(logging_config={"enable_access_log": False}, ray_actor_options={"num_cpus": 0})
        async def empty_handler(request):
            return {}

        serve.run(empty_handler.bind(), name="empty", route_prefix=routes["empty"])
        for round_index in range(rounds):
            for name, route in routes.items():
                responses = send_requests(url + route, bodies[round_index::rounds], 1)
                assert all(response.status == 200 for response in responses)
                latencies[name] += [response.latency for response in responses]
        concurrent_responses = send_requests(url + routes["ours"], bodies, 32)
    return {
        "ratio": round(np.median(latencies["ours"]) / np.median(latencies["empty"]), 2),
        **{
            name: {f"p{percentile}_ms": round(1_000 * np.percentile(seconds, percentile), 1) for percentile in (50, 99)}
            for name, seconds in latencies.items()
        },
        "requests_per_second_at_32_connections": round(len(bodies) / concurrent_responses[-1].end_time, 1),
    }
