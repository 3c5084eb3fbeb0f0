"""Draw the README's chart from the figures of docs/performance.md: ``python -m bench.chart``."""

from pathlib import Path

from matplotlib import pyplot as plt

# For each CPU: the work, and its speed-up over stock fp32.
FIGURES = {
    "AMD Zen 5, both sides held to AVX2": {
        "Linear, training, bf16": 1.48,
        "Linear, training, fp8": 1.41,
        "ResNet-50's convolutions, training, bf16": 1.45,
    },
    "Intel Ice Lake, both sides held to AVX2": {
        "Linear, training, bf16": 1.06,
        "Linear, inference, int8": 2.46,
        "ResNet-50, inference, int8": 1.60,
        "SmolLM2-135M, generate, int8": 1.70,
    },
    "AMD Zen 5, AVX512-BF16": {"Linear, training, bf16": 3.36},
    "Intel Ice Lake, AVX512-VNNI": {
        "Linear, training, bf16": 1.31,
        "DistilBERT, training step, bf16": 1.50,
    },
}


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "mixprec", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 2.7), layout="constrained")
    labels: list[str] = []
    for cpu, speedups in FIGURES.items():
        places = range(len(labels), len(labels) + len(speedups))
        axes.bar_label(axes.barh(places, speedups.values(), label=cpu), fmt="%.2fx", padding=3)
        labels += speedups
    axes.set_yticks(range(len(labels)), labels)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel="Speed-up over stock fp32, on two cores", xlim=(0, 4.6))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    figure.savefig(Path(__file__).parents[1] / "docs/speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
