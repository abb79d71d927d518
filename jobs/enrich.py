"""`kgc enrich` on Ray: ray job submit -- python jobs/enrich.py fb15k-237 --llm vllm:MODEL --out DIR"""

from kgc_ray.cli.main import run_job

if __name__ == "__main__":
    run_job("enrich")
