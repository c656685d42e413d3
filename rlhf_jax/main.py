"""The command: `python -m rlhf_jax.main --config=configs/NAME.py[:variant] [--config.a.b=value ...]`."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from rlhf_jax.config.loading import SHIPPED, load_config, override, parse
from rlhf_jax.errors import DivergenceError, UserError


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for a user's mistake, 1 for divergence, 128 + the signal that stopped it."""
    parser = argparse.ArgumentParser(
        prog="rlhf-jax",
        usage="%(prog)s --config=FILE.py[:variant] [--config.section.field=value ...] [options]",
        epilog="Shipped configs: "
        + ", ".join(f"configs/{path.name}" for path in sorted(SHIPPED.glob("*.py"))),
        allow_abbrev=False,
    )
    parser.add_argument("--config", required=True, help="a file whose get_config() returns the recipe")
    parser.add_argument(
        "--workdir", help="where results go, and a checkpoint is resumed (default: under runs/)"
    )
    parser.add_argument(
        "--mode", default="train", choices=["train", "check", "evaluate", "generate", "export"]
    )
    args, flags = parser.parse_known_args(argv)
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # or it says that PyTorch is missing
    from rlhf_jax import modes, preflight, run, stages, workdirs  # slow to import, so not before --help
    from rlhf_jax.training.display import printable

    try:
        config = load_config(args.config)
        override(config, _overrides(config, flags))
        workdir = Path(args.workdir or workdirs.default(args.config, config)).expanduser()
        if args.mode == "check":
            preflight.check(stages.resolved(config), workdir)
            return 0
        if args.mode != "train":
            config = stages.resolved(config)
            getattr(modes, args.mode)(
                config, workdir if args.workdir else workdirs.trained_like(workdir, config)
            )
            return 0
        stopped = run.train(config, workdir).stopped
    except (UserError, DivergenceError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        stopped = "SIGINT"
    return 128 + signal.Signals[stopped] if stopped in ("SIGINT", "SIGTERM") else 0


def _overrides(config: ConfigDict, flags: list[str]) -> dict[str, Any]:
    """Reads `--config.a.b=3`, `--config.a.b 3`, `--config.flag` and `--noconfig.flag`."""
    values = {}
    while flags:
        flag, given, text = flags.pop(0).partition("=")
        prefix, _, name = flag.partition(".")
        if prefix not in ("--config", "--noconfig") or (prefix == "--noconfig" and given):
            raise UserError(f"{flag} is not a flag. A field is set as --config.section.field=value.")
        if prefix == "--noconfig":
            text = "false"
        elif not given and flags and not flags[0].startswith("--"):
            text = flags.pop(0)
        elif not given:
            text = "true"
        values[name] = parse(config, name, text)
        if not given and text in ("true", "false") and not isinstance(values[name], bool):
            raise UserError(f"{flag} needs a value: --config.{name}=VALUE.")
    return values


if __name__ == "__main__":
    sys.exit(main())
