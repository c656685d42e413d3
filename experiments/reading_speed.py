"""Times reading and tokenising a file of short rows, into an empty cache and then from it.

python experiments/reading_speed.py ROWS
"""

import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

from rlhf_jax import load_config
from rlhf_jax.run.prepare import set_up

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"], path = folder, Path(folder) / "rows.jsonl"
        with path.open("w") as file:
            for i in range(int(sys.argv[1])):
                print(json.dumps({"prompt": f"What comes after {i}?", "completion": f" {i + 1}"}), file=file)
        config = load_config(
            "configs/sft_tldr.py",
            task="prompts",
            data={"train": path, "validation": "builtin:tldr/validation"},
        )
        for cache in ("empty", "filled"):
            data = set_up(config, {}, "inspect").data
            assert data.encoder.model.tokenizer  # loaded before the clock starts
            started = time.perf_counter()
            rows = len(data.training_rows())
            seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            print(f"{rows:,} rows, cache {cache}: {seconds:.1f} s, peak {peak / 1e6:.2f} GB (on Linux)")
