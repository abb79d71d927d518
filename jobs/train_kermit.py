"""`kgc train --method kermit` on Ray: ray job submit -- python jobs/train_kermit.py [GRAPH] [--out MODEL]

With no arguments, it trains on `places` with the recipe `kermit-quick`.
"""

import sys

from kgc_ray.cli.main import run_job

if __name__ == "__main__":
    quick_defaults = {} if sys.argv[1:] else {"recipe": "kermit-quick"}
    run_job("train", graph="places", method="kermit", **quick_defaults)
