"""The command line: ``python -m mixprec``."""

import argparse
import io
import sys

from mixprec._tools.commands import bench, compare, include_dir, info, run, selftest


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m mixprec")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in (compare, info, run, selftest, bench, include_dir):
        command.add_parser(commands)
    arguments = parser.parse_args()
    # On Windows, a pipe's encoding may lack the letters of a path.
    if arguments.run is not run.run and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return int(arguments.run(arguments))


if __name__ == "__main__":
    raise SystemExit(main())
