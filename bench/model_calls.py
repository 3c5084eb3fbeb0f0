"""The work that the whole-model benchmark times. Each function builds it for one dtype."""

import tempfile
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from mixprec._tools.commands.timing import Call

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "distilbert/distilbert-base-uncased"
NEW_TOKENS = 16
TRAINER_STEPS = 2


def _training_step(model: nn.Module, input: torch.Tensor, dtype: torch.dtype) -> Call:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    labels = torch.randint(10, input.shape[:1])

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            loss = F.cross_entropy(model(input), labels)
        loss.backward()
        optimizer.step()

    return step


def mlp(dtype: torch.dtype) -> Call:
    hidden = [nn.Linear(784, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU()]
    return _training_step(nn.Sequential(*hidden, nn.Linear(2048, 10)), torch.randn(512, 784), dtype)


def cnn(dtype: torch.dtype) -> Call:
    model = nn.Sequential()
    for inputs, outputs in [(3, 64), (64, 128), (128, 256), (256, 256)]:
        model.extend([nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs)])
        model.extend([nn.ReLU(), nn.MaxPool2d(2)])
    model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10)])
    return _training_step(model, torch.randn(64, 3, 32, 32), dtype)


def lstm(dtype: torch.dtype) -> Call:
    model = nn.LSTM(256, 512, 2).to(dtype)
    input = torch.randn(50, 32, 256).to(dtype)
    return lambda: torch.autograd.grad(model(input)[0].sum(), list(model.parameters()))


def quiet_transformers() -> Any:
    import tqdm
    import transformers

    tqdm.tqdm.monitor_interval = 0  # Its thread would keep the overrides in place for fp32.
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def language_model(dtype: torch.dtype) -> Any:
    return quiet_transformers().AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=dtype)


def prompt(dtype: torch.dtype) -> Call:
    model, tokens = language_model(dtype), torch.arange(1000, 1256)[None]
    return torch.no_grad()(lambda: model(tokens))


def decoding(dtype: torch.dtype) -> Call:
    model, tokens = language_model(dtype), torch.arange(1000, 1032)[None]
    with torch.no_grad():
        cache = model(tokens).past_key_values

    @torch.no_grad()
    def decode() -> None:
        token = tokens[:, -1:]
        for _ in range(NEW_TOKENS):
            token = model(token, past_key_values=cache).logits.argmax(-1)
        cache.crop(-NEW_TOKENS)

    return decode


def trainer(dtype: torch.dtype) -> Call:
    transformers = quiet_transformers()
    if dtype == torch.float16:
        raise SystemExit("error: Trainer has no fp16 mode on the CPU; leave out that workload")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER)
    texts = torch.randint(1000, 20000, (8 * TRAINER_STEPS, 64))
    rows = [{"input_ids": text, "labels": int(text[0]) % 2} for text in texts]
    # Trainer's default, but kept between calls: a real run allocates its state only once.
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)

    def train() -> None:
        with tempfile.TemporaryDirectory() as folder:
            options = transformers.TrainingArguments(
                folder,
                use_cpu=True,
                bf16=dtype == torch.bfloat16,
                max_steps=TRAINER_STEPS,
                save_strategy="no",
                disable_tqdm=True,
            )
            job = transformers.Trainer(
                model, options, train_dataset=rows, optimizers=(optimizer, None)
            )
            job.remove_callback(transformers.PrinterCallback)
            job.train()

    return train


WORKLOADS = {
    "mlp": ("MLP 784-2048-2048-10, batch 512, an SGD step under torch.autocast", mlp),
    "prompt": ("SmolLM2-135M, a 256-token prompt", prompt),
    "decoding": (f"SmolLM2-135M, decoding {NEW_TOKENS} tokens", decoding),
    "trainer": (f"DistilBERT, {TRAINER_STEPS} Trainer steps of 8 x 64 tokens", trainer),
    "cnn": ("Four-layer CNN, batch 64, an SGD step under torch.autocast", cnn),
    "lstm": ("LSTM 256-512-512, 50 steps, batch 32, forward and backward", lstm),
}
