"""`ppo_rewrite_coqa.py` under QuAC's rules. `docs/rewriting.md` has scores on real data.

python -m rlhf_jax.main --config=configs/ppo_rewrite_quac.py[:variant]

(none)   laptop size
full     the settings of Ishii et al. (2022); it needs data.train, model.name and reader.name. Not yet run
tiny     random weights and no download, as a smoke test
"""

from pathlib import Path

from ml_collections import ConfigDict

from rlhf_jax import load_config
from rlhf_jax.config import variant_of


def get_config(variant: str = "") -> ConfigDict:
    return variant_of("configs/ppo_rewrite_quac.py", {"": laptop, "full": full, "tiny": tiny}, variant)


def laptop(variant: str = "") -> ConfigDict:
    c = _from_coqa(variant)
    c.data.update(
        train="builtin:conversations_quac/train", validation="builtin:conversations_quac/validation"
    )
    return c


def full() -> ConfigDict:
    c = _from_coqa("full")
    c.data.train = None  # the hub's QuAC is a script, which `datasets` no longer runs
    c.reader.advance = 128
    c.train.batch_size = 8
    return c


def tiny() -> ConfigDict:
    return laptop("tiny")


def _from_coqa(variant: str) -> ConfigDict:
    return load_config(f"{Path(__file__).with_name('ppo_rewrite_coqa.py')}:{variant}")
