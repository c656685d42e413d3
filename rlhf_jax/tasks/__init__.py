"""The tasks by name, and the built-in data sets, which a config names as `builtin:tldr/train`."""

from pathlib import Path

from rlhf_jax.tasks import tldr
from rlhf_jax.tasks.task import Task

TASKS: dict[str, Task] = {"prompts": Task(), "tldr": tldr.TASK}
BUILTIN: dict[str, Path] = {
    f"builtin:{path.parent.name}/{path.stem}": path
    for path in sorted(Path(__file__).parent.glob("data/*/*.jsonl"))
}
