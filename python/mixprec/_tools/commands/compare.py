"""``python -m mixprec compare NAME``: ``compare`` for a transformers model."""

import argparse
from pathlib import Path
from typing import Any

from mixprec._hf.pretrained.request import check_packages
from mixprec._tools.commands.info import print_machine
from mixprec._tools.compare import compare


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("compare", help="find the fastest way to run a Hugging Face model")
    add = parser.add_argument
    add("name", metavar="NAME", help="a model on the Hub, or its folder")
    add("--training", action="store_true", help="time a forward and a backward pass")
    add("--tolerance", type=float, help="the largest relative error (default: 0.1, training 0.2)")
    add("--batch", type=int, help="inputs in a batch (default: 4, and 1 to generate)")
    add("--length", type=int, default=128, help="tokens in each text (default: 128)")
    add("--text", type=Path, metavar="FILE", help="UTF-8 text to take them from")
    parser.set_defaults(run=run, usage_error=parser.error)


def run(arguments: argparse.Namespace) -> int:
    name, training = arguments.name, arguments.training
    for option, least in {"tolerance": 0, "batch": 1, "length": 1}.items():
        if (value := getattr(arguments, option)) is not None and not value >= least:
            arguments.usage_error(f"--{option} must be at least {least}, got {value}")
    try:
        text = arguments.text and arguments.text.read_text("utf-8")
    except (OSError, UnicodeError) as error:
        arguments.usage_error(f"cannot read {arguments.text}: {error}")
    try:
        check_packages()
        from mixprec._hf.examples import example_work, load_stock

        model = load_stock(name)
        work, what = example_work(model, name, training, arguments.batch, arguments.length, text)
        print_machine()
        print(f"Work:     {type(model).__name__}, {what}\n", flush=True)
        print(compare(model, work, training, arguments.tolerance))
    except Exception as error:  # Mostly that of a model which this work does not suit.
        raise SystemExit(f"error: cannot compare {name}: {type(error).__name__}: {error}") from None
    return 0
