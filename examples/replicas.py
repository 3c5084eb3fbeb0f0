"""Train on Fashion-MNIST with four replicas, through PopTorch's interface.

Both commands reach the same weights, up to rounding:

    python examples/replicas.py
    torchrun --nproc-per-node 2 examples/replicas.py
"""

import argparse
import os
from pathlib import Path

import fashion_mnist_data as data
import torch
from torch import nn
from torch.utils.data import TensorDataset

import mixprec
from mixprec.compat import poptorch


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 10)
        )

    def forward(self, images, labels=None):
        logits = self.layers(images)
        return logits if labels is None else (logits, nn.functional.cross_entropy(logits, labels))


def say(text):
    if os.environ.get("RANK", "0") == "0":
        print(text)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--precision", choices=["fp32", "bf16", "fp8"], default="bf16")
parser.add_argument("--data", type=Path, help="a folder that holds the four IDX files")
arguments = parser.parse_args()
training_set, test_set = (TensorDataset(*split) for split in data.load(arguments.data))

options = poptorch.Options().deviceIterations(5).replicationFactor(4).randomSeed(0)
batches = poptorch.DataLoader(options, training_set, batch_size=30, shuffle=True)
model = Classifier()
if arguments.precision != "fp32":
    mixprec.convert(model, arguments.precision)
train = poptorch.trainingModel(model, batches.options, torch.optim.Adam(model.parameters()))
for call, (images, labels) in enumerate(batches):
    _, losses = train(images, labels)  # Five steps. Each replica returns its last loss.
    if call % 20 == 0:
        say(f"step {5 * (call + 1)}: loss {losses.mean():.3f}")

predict = poptorch.inferenceModel(model.eval(), poptorch.Options().replicationFactor(2))
images, labels = test_set.tensors
say(f"test accuracy {(predict(images).argmax(1) == labels).float().mean():.1%}")
