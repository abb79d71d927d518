"""`kgc serve` on Ray, until the job is stopped: ray job submit -- python jobs/serve.py MODEL"""

from kgc_ray.cli.main import run_job

if __name__ == "__main__":
    run_job("serve")
