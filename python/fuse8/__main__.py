"""`python -m fuse8 overlay` prints the library to preload over TransformerEngine."""

import argparse
from pathlib import Path


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fuse8")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("overlay", help="print the path of libfuse8_overlay.so, for LD_PRELOAD")
    parser.parse_args()
    # Not resolved: in a build tree this file is a link to the sources, and the library is beside the link.
    overlay = Path(__file__).absolute().with_name("libfuse8_overlay.so")
    if not overlay.exists():
        parser.exit(1, f"fuse8 overlay: {overlay} is missing; reinstall the package\n")
    print(overlay)


if __name__ == "__main__":
    _main()
