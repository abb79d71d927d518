"""`kgc collect` on Ray: ray job submit -- python jobs/collect_paths.py GRAPH --out DIR"""

from kgc_ray.cli.main import run_job

if __name__ == "__main__":
    run_job("collect")
