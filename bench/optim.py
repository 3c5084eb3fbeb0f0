"""Time fused steps on split weights against torch's fused fp32: ``python -m bench.optim``."""

import argparse
import copy

from bench import machine, options

_BLOCK = [(768, 768), (768,)] * 4 + [(3072, 768), (3072,), (768, 3072), (768,)]
SHAPES = {
    "MLP 784-2048-2048-10": [(2048, 784), (2048,), (2048, 2048), (2048,), (10, 2048), (10,)],
    "6 transformer blocks, width 768": _BLOCK * 6,
    "20 layers of 128 x 128": [(128, 128), (128,)] * 20,
}
OPTIMIZERS = {"AdamW": {}, "Adam": {}, "Adagrad": {}, "SGD": {"momentum": 0.9}}


def print_tables(arguments: argparse.Namespace) -> None:
    import torch  # It reads the instruction-set limits only once.

    import mixprec
    from bench.setup import each_thread_count
    from mixprec._tools.commands.markdown import format_speedup, print_header, print_row
    from mixprec._tools.commands.timing import compare

    def measure(name: str, shapes: list[tuple[int, ...]]) -> str:
        stock = torch.nn.ParameterList(torch.randn(shape) for shape in shapes)
        model = copy.deepcopy(stock)
        kind, settings = getattr(torch.optim, name), OPTIMIZERS[name]
        peer = kind(stock.parameters(), fused=True, **settings)
        _, ours = mixprec.master_weights(model, kind(model.parameters(), **settings))
        for wide, narrow in zip(stock, model, strict=True):
            narrow.grad = torch.randn_like(narrow)
            wide.grad = narrow.grad.float()
        timing = compare(ours.step, peer.step, arguments.budget)
        return f"{timing.our_seconds * 1e3:.2f} ms, {format_speedup(timing)}"

    for threads in each_thread_count(arguments):
        print_header(f"One step, {threads} thread(s)", "Parameters", *arguments.optimizers)
        for title, shapes in SHAPES.items():
            print_row(title, *[measure(name, shapes) for name in arguments.optimizers])


def main() -> None:
    parser = options.new_parser("optim", __doc__)
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    arguments = parser.parse_args()
    machine.hold_to_isa(arguments.isa)
    print_tables(arguments)


if __name__ == "__main__":
    main()
