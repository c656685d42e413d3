"""The command: `python -m rlhf_jax.main --config=configs/NAME.py[:variant] [--config.a.b=value ...]`."""

import argparse
import ast
import gc
import logging
import os
import re
import signal
import sys
from collections.abc import Sequence

import jax
from ml_collections import ConfigDict

from rlhf_jax.config.fields import TYPE_NAMES, flatten, override
from rlhf_jax.config.recipes import load_config, recorded, shipped_recipes
from rlhf_jax.config.sections import closest_field, settings_for, unknown_field
from rlhf_jax.credentials import redact
from rlhf_jax.errors import DivergenceError, UserError
from rlhf_jax.parallel import hosts
from rlhf_jax.run.session import exit_if_compiling, safe_interrupts
from rlhf_jax.workdir.artifacts import refuse_users_file
from rlhf_jax.workdir.folders import AnyPath, as_path, holds_run
from rlhf_jax.workdir.logs import printable

MODES = ("train", "check", "plan", "evaluate", "generate", "export", "selftest")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status.

    The status is 0 on success, 2 for a user's mistake or a plan that does not fit, 1 for divergence or a
    failed self-test, and 128 plus the signal's number if a signal stopped the run.
    """
    parser = _parser()
    args, flags = parser.parse_known_args(argv)
    if not (args.config or flags or args.workdir or args.start_from or args.mode == "selftest"):
        parser.error("give a --config, an algorithm with its model and data, or the --workdir of a run")
    # Hide Transformers' warning that PyTorch is not installed.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if argv is None:  # only when this is the program itself, and not when Python code calls it
        _hide_abandoned_transfers()
        if args.target:  # leave this machine's accelerators to the runs that may be using them
            jax.config.update("jax_platforms", "cpu")
        # Imports and tracing create millions of lasting objects, which each full collection would scan.
        gc.set_threshold(*gc.get_threshold()[:2], 100)
    status = _exit_status(args, flags, may_exit=argv is None)
    if argv is None and status:
        exit_if_compiling(status)
    return status


def _exit_status(args: argparse.Namespace, flags: list[str], *, may_exit: bool) -> int:
    try:
        if args.mode == "selftest":
            return _selftest(args, flags)
        # When `main` is called from Python code, the Ctrl-C handler must not exit the caller's process.
        with safe_interrupts(may_exit=may_exit):
            stopped = _run(args, flags)
    except (UserError, DivergenceError) as error:
        print(f"Error: {printable(redact(str(error)))}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        stopped = "SIGINT"
    return 128 + signal.Signals[stopped] if stopped in ("SIGINT", "SIGTERM") else 0


def _hide_abandoned_transfers() -> None:
    """Keeps the report of a failed checkpoint save or load to one line.

    When one array fails, Orbax abandons the others, and each prints a traceback at some later time.
    """
    logging.getLogger("asyncio").addFilter(lambda record: "/orbax/" not in logging.Formatter().format(record))
    report = sys.unraisablehook
    sys.unraisablehook = lambda args: str(args.exc_value) == "Event loop is closed" or report(args)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rlhf-jax",
        usage="%(prog)s --config=FILE.py[:variant] [--config.section.field=value ...] [options]\n"
        "       %(prog)s --config.algorithm=NAME --config.model.name=MODEL --config.data.train=FILE ...\n"
        "       %(prog)s --workdir=DIR [--mode=MODE] [--step=N] [--config.section.field=value ...]\n"
        "       %(prog)s --from=WORKDIR[@STEP] [--config.section.field=value ...] [--workdir=DIR]\n"
        "       %(prog)s --mode=selftest [--workdir=DIR]",
        epilog=f"Shipped configs: {shipped_recipes()}",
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
    add("--target", metavar="KIND:N", help="the accelerators that --mode=plan is for: h100:8, 24GB:1, ...")
    add("--coordinator", metavar="HOST:PORT", help="of several processes; also `auto` or `none`")
    add("--processes", type=int, metavar="N", help="how many there are")
    add("--process_id", type=int, metavar="I", help="which one this is, from 0")
    return parser


def _selftest(args: argparse.Namespace, flags: list[str]) -> int:
    from rlhf_jax.tools import selftest

    defaults = vars(_parser().parse_args([]))
    given = [f"--{name.removeprefix('start_')}" for name, x in vars(args).items() if x != defaults[name]]
    if unused := [flag for flag in given + flags if flag not in ("--mode", "--workdir")]:
        raise UserError(f"--mode=selftest takes only --workdir, not {unused[0]}.")
    folder = as_path(args.workdir or ".")
    refuse_users_file(folder / "selftest.json")
    return 0 if selftest.run(folder) else 1


def _run(args: argparse.Namespace, flags: list[str]) -> str | None:
    """Runs the requested `--mode`. Returns why training stopped early, such as "SIGINT", or else None."""
    # Imported here because these modules load slowly, and `--help` does not need them.
    from rlhf_jax.run import modes, train, workdirs

    if args.devices is not None and args.mode != "plan":
        raise UserError("--devices is for --mode=plan. To train on fewer devices, set --config.mesh.data.")
    if args.target is not None and args.mode != "plan":
        raise UserError("--target is for --mode=plan.")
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
        return train.train(config, workdir, start_from=args.start_from).stopped
    if args.mode == "plan":
        machine = {"target": args.target, "devices": args.devices, "processes": args.processes}
        if not modes.plan(config, args.workdir, **machine)["fits"]:
            raise UserError("This run does not fit in the devices' memory.")
        return None
    if args.mode == "check":
        modes.check(config, workdir, args.step)
        return None
    if args.workdir:
        workdirs.refuse_mistyped(workdir)
    else:
        workdir = workdirs.trained_like(workdir, config)
    try:
        config = workdirs.resolve_stages(workdirs.restore_defaults(config, workdir), train.train_stage)
    except train.StageStopped as stage:
        return stage.result.stopped
    run_mode = modes.evaluate_in if args.mode == "evaluate" else getattr(modes, args.mode)
    run_mode(config, workdir, args.step)
    return None


def _config_and_workdir(args: argparse.Namespace, flags: list[str]) -> tuple[ConfigDict, AnyPath]:
    """Returns the config, with the `--config.*` flags applied, and the workdir.

    Without `--config`, the config is that of the run in `--workdir` or `--from`, or else the default.
    """
    from rlhf_jax.run import branches, workdirs

    parent = branches.Parent.parse(args.start_from) if args.start_from else None
    texts = dict(flag.partition("=")[::2] for flag in flags)

    def configured(workdir: AnyPath | None) -> ConfigDict:
        is_new = not (parent or (workdir and holds_run(workdir)))
        if args.config or (is_new and (workdir is None or "--config.model.name" in texts)):
            return _apply_flags(load_config(args.config), flags)
        read = parent.config if parent else recorded
        return _apply_flags(read(workdir, texts.get("--config.algorithm"), args.trust_code), flags)

    if args.workdir:
        return configured(workdir := as_path(args.workdir)), workdir
    config = configured(None)
    if not parent:
        return config, workdirs.default(args.config, config)
    workdir = parent.branch_workdir(config)
    return config if args.config else configured(workdir), workdir


def _apply_flags(config: ConfigDict, flags: Sequence[str]) -> ConfigDict:
    """Reads `--config.a.b=3`, `--config.a.b 3`, `--config.flag` and `--noconfig.flag`."""
    texts: dict[str, str | bool] = {}  # a flag without a value is a boolean
    remaining = list(flags)
    while remaining:
        flag, equals, text = remaining.pop(0).partition("=")
        prefix, _, name = flag.partition(".")
        if prefix == "--config" and equals:
            texts[name] = text
        elif prefix == "--config" and remaining and not remaining[0].startswith("--"):
            texts[name] = remaining.pop(0)
        elif prefix in ("--config", "--noconfig") and not equals:
            texts[name] = prefix == "--config"
        else:
            closest = closest_field(flag.lstrip("-").replace("-", "_"), config.algorithm)
            hint = f" Did you mean {closest}?" if closest else ""
            raise UserError(f"{flag} is not a flag. A field is set as --config.section.field=value.{hint}")
    if isinstance(texts.get("algorithm"), str):  # set first, as an algorithm may add its own fields
        override(config, {"algorithm": texts["algorithm"]})
    values = {name: _parse(config, name, str(text)) for name, text in texts.items()}
    for name, value in values.items():
        if isinstance(texts[name], bool) and not isinstance(value, bool):
            raise UserError(f"--config.{name} needs a value: --config.{name}=VALUE.")
    return override(config, values)


def _parse(config: ConfigDict, name: str, text: str) -> object:
    """Converts a flag's text to its field's type. Invalid text stays text, which `override` rejects."""
    if name.startswith("user."):
        return _user_value(config, name, text)
    settings = settings_for(config.algorithm)
    if name not in settings:
        raise UserError(unknown_field(name, config.algorithm))
    kind = settings[name].kind
    if text == "None" or (text.lower() in ("none", "null", "") and kind not in (str, object)):
        return None
    try:
        if kind is bool:
            return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
        if kind in (int, float):
            return kind(text)
    except (KeyError, ValueError):
        return text
    if kind is not tuple and name != "train.loss_terms":
        return text
    value = _literal(text)
    if name == "generation.stop_strings" and not isinstance(value, tuple | list):
        # The flag's text is one stop string, even if it has commas. `\n` and `\t` become a newline and a tab.
        return re.sub(r"\\[nt]", lambda match: {"n": "\n", "t": "\t"}[match[0][1]], text)
    return tuple(_literal(item.strip()) for item in text.split(",")) if value is text else value


def _user_value(config: ConfigDict, name: str, text: str) -> object:
    """Parses a `--config.user.*` flag's text as the field's current type, or else as a Python literal."""
    old = flatten(config).get(name)
    value = {"true": True, "false": False, "none": None}.get(text.lower(), _literal(text))
    if isinstance(old, str) and text != "None":
        return text
    if isinstance(old, int | float) and not (value is None or isinstance(value, int | float)):
        raise UserError(f"{name} takes {TYPE_NAMES[type(old)]}, not {text!r}.")
    return float(value) if isinstance(old, float) and type(value) is int else value


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


if __name__ == "__main__":
    sys.exit(main())
