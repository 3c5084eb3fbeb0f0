"""The command line: ``python -m mixprec``."""

import argparse

from mixprec._tools.commands import bench, include_dir, info, run, selftest


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m mixprec")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in (info, run, selftest, bench, include_dir):
        command.add_parser(commands)
    arguments = parser.parse_args()
    return int(arguments.run(arguments))


if __name__ == "__main__":
    raise SystemExit(main())
