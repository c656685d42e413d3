"""The command: `python -m rlhf_jax.main --config=configs/NAME.py[:variant] [--config.a.b=value ...]`."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from rlhf_jax.config.earlier import load_config, recorded
from rlhf_jax.config.fields import unknown_field
from rlhf_jax.config.loading import SHIPPED, override, parse
from rlhf_jax.credentials import redact
from rlhf_jax.errors import DivergenceError, UserError

MODES = ("train", "check", "plan", "evaluate", "generate", "export", "selftest")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status.

    It is 2 for a user's mistake, 1 for divergence or a failed self-test, or 128 + the signal that stopped it.
    """
    parser = _parser()
    args, flags = parser.parse_known_args(argv)
    if not (args.config or flags or args.workdir or args.start_from or args.mode == "selftest"):
        parser.error("give a --config, an algorithm with its model and data, or the --workdir of a run")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # or it says that PyTorch is missing
    from rlhf_jax.training.stopping import safe_interrupts
    from rlhf_jax.workdir.display import printable

    try:
        if args.mode == "selftest":
            return _selftest(args, flags)
        with safe_interrupts(may_exit=argv is None):  # a caller that passes arguments wants a status back
            stopped = _run(args, flags)
    except (UserError, DivergenceError) as error:
        print(f"Error: {printable(redact(str(error)))}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        stopped = "SIGINT"
    return 128 + signal.Signals[stopped] if stopped in ("SIGINT", "SIGTERM") else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rlhf-jax",
        usage="%(prog)s --config=FILE.py[:variant] [--config.section.field=value ...] [options]\n"
        "       %(prog)s --config.algorithm=NAME --config.model.name=MODEL --config.data.train=FILE ...\n"
        "       %(prog)s --workdir=DIR [--mode=MODE] [--step=N] [--config.section.field=value ...]\n"
        "       %(prog)s --from=WORKDIR[@STEP] [--config.section.field=value ...] [--workdir=DIR]\n"
        "       %(prog)s --mode=selftest [--workdir=DIR]",
        epilog="Shipped configs: "
        + ", ".join(f"configs/{path.name}" for path in sorted(SHIPPED.glob("*.py"))),
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--config", metavar="FILE", help="a recipe; its variant `:tiny` is a smoke test")
    add("--workdir", metavar="DIR", help="for results, and to resume (default: under runs/)")
    add("--mode", default="train", choices=MODES, metavar="MODE", help=", ".join(MODES))
    add("--step", type=int, metavar="N", help="the checkpoint to check, evaluate, generate with or export")
    add("--from", dest="start_from", metavar="WORKDIR[@STEP]", help="go on from that run, as a new one")
    add("--trust_code", action="store_true", help="import the code that someone else's workdir names")
    add("--profile", action="store_true", help="write a JAX trace of the second to fourth steps")
    add("--devices", type=int, metavar="N", help="how many --mode=plan is to plan for")
    add("--target", metavar="KIND:N", help="the accelerators that --mode=plan is for, such as h100:8")
    add("--coordinator", metavar="HOST:PORT", help="of several processes; also `auto` or `none`")
    add("--processes", type=int, metavar="N", help="how many there are")
    add("--process_id", type=int, metavar="I", help="which one this is, from 0")
    return parser


def _selftest(args: argparse.Namespace, flags: list[str]) -> int:
    given = [
        f"--{name.removeprefix('start_')}"
        for name, x in vars(args).items()
        if x != _parser().get_default(name)
    ]
    if unused := [flag for flag in given + flags if flag not in ("--mode", "--workdir")]:
        raise UserError(f"--mode=selftest takes only --workdir, not {unused[0]}.")
    from rlhf_jax.commands import selftest
    from rlhf_jax.workdir.folders import as_path
    from rlhf_jax.workdir.ownership import refuse_users_file

    refuse_users_file((folder := as_path(args.workdir or ".")) / "selftest.json")
    return 0 if selftest.run(folder) else 1


def _run(args: argparse.Namespace, flags: list[str]) -> str | None:
    """Why training stopped early, if it did."""
    # Slow to import, so not before --help.
    from rlhf_jax.commands import dry_runs, modes, stages, train, workdirs
    from rlhf_jax.parallel import hosts

    if args.devices is not None and args.mode != "plan":
        raise UserError("--devices is for --mode=plan. To train on fewer devices, set --config.mesh.data.")
    if args.target is not None and (args.mode != "plan" or args.devices is not None):
        raise UserError("--target is for --mode=plan, and gives the number of devices in place of --devices.")
    if args.step is not None and args.mode in ("train", "plan"):
        raise UserError(
            f"--step is not for --mode={args.mode}. To train on from a step, give --from=WORKDIR@STEP."
        )
    if args.start_from and args.mode != "train":
        raise UserError("--from is for training. Choose a checkpoint with --workdir and --step.")
    if args.devices is None and args.target is None:
        hosts.connect(args.coordinator, args.processes, args.process_id)
    config, workdir = _config_and_workdir(args, flags + ["--config.log.profile"] * args.profile)
    if args.mode == "train":
        if not any(flag.partition("=")[0] == "--config.train.keep_checkpoints" for flag in flags):
            workdirs.keep_checkpoints(config, workdir)  # the recipe's number may be below an earlier flag's
        return train.train(config, workdir, start_from=args.start_from).stopped
    if args.mode == "plan":
        dry_runs.plan(
            config, args.workdir, target=args.target, devices=args.devices, processes=args.processes
        )
        return None
    if args.mode == "check":
        dry_runs.check(config, workdir, args.step)
        return None
    if args.workdir:
        workdirs.refuse_mistyped(workdir)
    else:
        workdir = workdirs.trained_like(workdir, config, stages.with_stand_ins)
    try:
        config = stages.resolved(workdirs.continued(config, workdir), train.train_stage)
    except train.StageStopped as stopped:
        return stopped.args[0].stopped
    if args.mode == "evaluate":
        modes.evaluate_in(config, workdir, args.step)
    else:
        getattr(modes, args.mode)(config, workdir, args.step)
    return None


def _config_and_workdir(args: argparse.Namespace, flags: list[str]) -> tuple[ConfigDict, Any]:
    """Without a --config, the flags apply to the config of the workdir or parent, or to the defaults."""
    from rlhf_jax.commands import branches, workdirs
    from rlhf_jax.workdir.folders import as_path, holds_run

    parent = branches.Parent.parse(args.start_from) if args.start_from else None
    named = [flag.partition("=")[2] for flag in flags if flag.startswith("--config.algorithm=")][-1:]
    names_model = any(flag.partition("=")[0] == "--config.model.name" for flag in flags)

    def configured(workdir: Any) -> ConfigDict:
        is_new = not (parent or (workdir and holds_run(workdir)))
        if args.config or (is_new and (workdir is None or names_model)):
            return _apply_flags(load_config(args.config), [*flags])
        read = parent.config if parent else recorded
        return _apply_flags(read(workdir, named[0] if named else None, args.trust_code), [*flags])

    if args.workdir:
        return configured(workdir := as_path(args.workdir)), workdir
    config = configured(None)
    if not parent:
        return config, workdirs.default(args.config, config)
    workdir = branches.default_workdir(parent, config)
    return config if args.config else configured(workdir), workdir


def _apply_flags(config: ConfigDict, flags: list[str]) -> ConfigDict:
    """Reads `--config.a.b=3`, `--config.a.b 3`, `--config.flag` and `--noconfig.flag`."""
    texts: dict[str, tuple[str, bool]] = {}  # and whether the flag came without a value
    while flags:
        flag, given, text = flags.pop(0).partition("=")
        prefix, _, name = flag.partition(".")
        if prefix not in ("--config", "--noconfig") or (prefix == "--noconfig" and given):
            hint = unknown_field(flag.lstrip("-").replace("-", "_"), config.algorithm).partition(". ")[2]
            raise UserError(f"{flag} is not a flag. A field is set as --config.section.field=value. {hint}")
        if not given and prefix == "--config" and flags and not flags[0].startswith("--"):
            given, text = " ", flags.pop(0)
        texts[name] = text if given else str(prefix == "--config"), not given
    if "algorithm" in texts and not texts["algorithm"][1]:  # first, as it may bring a section of its own
        override(config, {"algorithm": texts["algorithm"][0]})
    values = {name: parse(config, name, text) for name, (text, _) in texts.items()}
    for name, (_, bare) in texts.items():
        if bare and not isinstance(values[name], bool):
            raise UserError(f"--config.{name} needs a value: --config.{name}=VALUE.")
    return override(config, values)


if __name__ == "__main__":
    sys.exit(main())
