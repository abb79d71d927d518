"""`kgc discover` on Ray: ray job submit -- python jobs/discover.py MODEL --top N --out FILE"""

from kgc_ray.cli.main import run_job

if __name__ == "__main__":
    run_job("discover")
