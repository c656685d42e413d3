"""The command `python -m rlhf_jax.report WORKDIR [WORKDIR ...]`."""

import argparse
import sys
from collections.abc import Sequence

from rlhf_jax.errors import UserError
from rlhf_jax.report.page import AXES, write
from rlhf_jax.report.runs import PARTS
from rlhf_jax.report.tables import table, write_csv
from rlhf_jax.workdir.logs import printable


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m rlhf_jax.report", description="Compares runs in one page.")
    add = parser.add_argument
    add("workdirs", nargs="+", metavar="WORKDIR", help="a workdir, or a folder of them")
    add("--output", default="report.html", metavar="FILE", help="default: %(default)s")
    add("--x", default="step", choices=AXES, help="what to plot against; default: %(default)s")
    add("--baseline", metavar="LABEL|WORKDIR", help="the group to take differences from; default: the first")
    add("--part", default="after", choices=PARTS, help="the results to compare; default: %(default)s")
    add("--csv", metavar="FILE", help="also writes the table there")
    args = parser.parse_args(argv)
    options = {"baseline": args.baseline, "part": args.part}
    try:
        print(printable(f"Wrote {write(args.workdirs, args.output, x=args.x, **options)}"))
        if args.csv:
            print(printable(f"Wrote {write_csv(table(args.workdirs, **options), args.csv)}"))
    except (UserError, OSError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
