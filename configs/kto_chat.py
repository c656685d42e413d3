"""KTO on chats whose last reply has a thumbs-up or thumbs-down `label`. See `docs/offline.md`.

python -m rlhf_jax.main --config=configs/kto_chat.py[:variant]

(none)   laptop size: the top of SmolLM2-135M-Instruct, on built-in chats that are labelled by rule
full     Qwen2.5-1.5B-Instruct on `trl-lib/kto-mix-14k`, for accelerators. Not yet run
tiny     random weights and no download, as a smoke test
"""

from ml_collections import ConfigDict

from rlhf_jax.config import base_config, recipes


def laptop() -> ConfigDict:
    c = base_config()
    c.note = recipes.laptop_note("kto_chat.py:full")
    c.algorithm = "kto"
    c.model.update(name="HuggingFaceTB/SmolLM2-135M-Instruct", trained_blocks=8)
    c.data.update(train="builtin:labelled_chats/train", validation="builtin:labelled_chats/validation")
    c.evaluation.update(before=False, max_rows=128)  # before training, every score is 0
    c.optimizer.update(learning_rate=5e-5, eps=1e-5)
    c.train.update(steps=72, batch_size=8)
    return c


def full() -> ConfigDict:
    c = recipes.for_accelerators(base_config())
    c.algorithm = "kto"
    c.model.name = "Qwen/Qwen2.5-1.5B-Instruct"
    c.data.update(train="hub:trl-lib/kto-mix-14k:train", validation="hub:trl-lib/kto-mix-14k:test")
    c.data.update(max_prompt_length=1024, max_completion_length=1024)
    c.optimizer.update(learning_rate=1e-6, eps=1e-5)
    c.train.update(epochs=1.0, batch_size=32, checkpoint_every=100)
    return c


def tiny() -> ConfigDict:
    c = recipes.smoke_test(laptop(), "tiny-random:llama")
    c.model.trained_blocks = 1
    c.data.update(max_prompt_length=96, max_completion_length=64)
    c.evaluation.update(before=True, max_rows=32)
    c.optimizer.learning_rate = 3e-3
    return c


get_config = recipes.variants(__file__, laptop, full, tiny)
