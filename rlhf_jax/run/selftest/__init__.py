"""`--mode=selftest`: checks and times this machine, with no config, download or network."""

import json
import platform
import re
import tempfile
import time
import traceback
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from rlhf_jax.errors import UserError
from rlhf_jax.run.selftest import checks, timings

# The distributions whose versions matter: JAX with its plugins and device libraries, and what builds on it.
PACKAGES = r"rlhf.jax|jax(lib|.*plugin)?|libtpu|nvidia.cudnn.cu\d+|flax|optax|orbax.checkpoint|transformers"
VERDICTS = {True: "passed", False: "FAILED", None: "does not apply"}


def run(folder: Path) -> bool:
    """Writes `selftest.json` in `folder` and prints a block for a bug report. True if nothing failed."""
    if jax.process_count() > 1:
        raise UserError("The self-test checks one host, but JAX is connected to several. Run it on one host.")
    file = folder / "selftest.json"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file.write_text("{}\n")  # an interrupted self-test must not leave an earlier one's results
    except OSError as error:
        raise UserError(f"{file} cannot be written ({error}). Choose another --workdir.") from None
    with tempfile.TemporaryDirectory() as scratch:
        checked = {x.__name__: _attempt(x, Path(scratch)) for x in checks.CHECKS}
        timed = {x.__name__: _attempt(x, Path(scratch)) for x in timings.TIMINGS}
    machine, results = _machine(), checked | timed
    failed = [name for name, result in results.items() if result.get("passed") is False]
    report = {"passed": not failed, "machine": machine, "checks": checked, "timings": timed}
    file.write_text(json.dumps(report, indent=2) + "\n")

    print(f"\nResults are in {file}. For a bug report, paste this block:\n\n```")
    print(f"rlhf_jax self-test: {'FAILED ' + ', '.join(failed) if failed else 'passed'}")
    for name, value in machine.items():
        print(f"{name}: {value}")
    for name, result in results.items():
        verdict = VERDICTS[result["passed"]] if "passed" in result else "timed"
        print(f"{name}: {verdict} ({result['seconds']:.0f} s). {result['message']}")
    print("```")
    return not failed


def _attempt(part: Callable[[Path], dict[str, Any]], scratch: Path) -> dict[str, Any]:
    print(f"Running {part.__name__}", flush=True)
    started = time.perf_counter()
    try:
        result = part(scratch)
    except Exception as error:
        traceback.print_exc()
        result = {"passed": False, "message": f"{type(error).__name__}: {error}"}
    message = " ".join(_without_paths(result["message"]).split())[:500]
    return result | {"message": message, "seconds": round(time.perf_counter() - started, 1)}


def _without_paths(text: str) -> str:
    """Paths reveal user and project names. The home folder is removed first, as it may contain spaces."""
    text = text.replace(f"{Path.home()}/", "/")
    return re.sub(r"(?<![\w)\]])(?:/|[A-Z]:\\)[^\s'\"]+", "<path>", text)


def _machine() -> dict[str, str]:
    device = jax.devices()[0]
    packages = (x for x in metadata.distributions() if re.fullmatch(PACKAGES, x.name or ""))
    limit = (device.memory_stats() or {}).get("bytes_limit")
    return {
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "packages": ", ".join(sorted({f"{x.name} {x.version}" for x in packages})),
        "devices": f"{jax.device_count()} x {device.device_kind}"
        + (f", {limit / 1e9:.1f} GB usable per device" if limit else ""),
        "runtime": " ".join(device.client.platform_version.split()),
    }
