"""Times fuse8 beside other libraries, and reports the results."""

import argparse
import sys
from collections.abc import Callable, Collection
from pathlib import Path

from bench import kernels, layers, report, steps, tables
from bench.results import InputError

ROOT = Path(__file__).resolve().parents[1]


def count(text: str) -> int:
    if not 0 < int(text) < 10**6:
        raise argparse.ArgumentTypeError("must be above 0 and below a million")
    return int(text)


def add_names(add: Callable[..., object], flag: str, known: Collection[str]) -> None:
    def parse(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name and name not in known]:
            raise argparse.ArgumentTypeError(f"'{unknown[0]}' is none of {', '.join(known)}")
        return [name for name in known if name in text.split(",")]

    add(flag, type=parse, default=list(known), help=f"any of {','.join(known)}; all by default")


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    adders = {}
    for name, module in {"kernels": kernels, "layers": layers, "steps": steps, "report": report}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(module=module)
        add = adders[name] = command.add_argument
        add("--profile", type=count, default=0, metavar="N", help="print the contenders' N largest kernels")
        if module is not report:
            add("--device", choices=("cuda", "cpu"), default="cuda")
            add("--json", type=Path, metavar="FILE", help="written as results arrive")
            add("--time-limit", type=count, default=module.SECONDS, help="in seconds; %(default)s by default")
            add("--check", action="store_true", help="list the missed targets, and fail if there are any")
        if module in (layers, steps):
            add_names(add, "--cases", module.CASES)
            add_names(add, "--contenders", module.ENTRANTS)
            add("--rounds", type=count, default=module.ROUNDS, help="%(default)s by default")
            add("--tiny", action="store_true", help="sizes for a smoke test, which the CPU always takes")

    add = adders["kernels"]
    add("--tool", type=Path, default=ROOT / "build/release/bin/fuse8", help="the time limit starts after it")
    for flag in kernels.TOOL_OPTIONS:
        add(f"--{flag}", help="as in `fuse8 bench`")
    add("--cudnn", action="store_true", help="as in `fuse8 bench`")
    add_names(add, "--peers", kernels.PEERS)
    add("--compile-all-shapes", action="store_true", help="run torch.compile at more than 8192x4096")
    add = adders["steps"]
    add("--layers", type=count, metavar="N", help="in place of each model's own depth, for a quick look")
    add("--no-profile", action="store_true", help="skip the profiled steps, to save time")
    add = adders["report"]
    add("files", type=Path, nargs="+", metavar="FILE", help="from --json, here or in `fuse8 bench`")
    add("--write", action="store_true", help="rewrite the manual's marked blocks and charts")
    add("--docs", type=Path, default=ROOT / "docs", metavar="FOLDER", help="where the manual is")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> None:
    options = parse_arguments(arguments)
    try:
        if options.module is report:
            report.report(options)
            return
        run, faults = options.module.measure(options)
    except (InputError, OSError) as error:
        sys.exit(f"bench: {error}")
    print(tables.everything(run, options.profile))
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
