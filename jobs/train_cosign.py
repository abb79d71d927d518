"""`kgc train --method cosign` on Ray: ray job submit -- python jobs/train_cosign.py [GRAPH] [--out MODEL]"""

from kgc_ray.cli.main import run_job

if __name__ == "__main__":
    run_job("train", graph="places", method="cosign")
