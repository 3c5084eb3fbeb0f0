"""The models that the benchmarks share, from the Hugging Face Hub or, for --tiny, made here."""

from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import tqdm
import transformers
from torch import Tensor, nn

tqdm.tqdm.monitor_interval = 0  # Its thread would keep accelerate()'s overrides in place.
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# The chapters of Python's language reference that are mostly prose.
CHAPTERS = ["objects", "execmodel", "exceptions", "naming", "types", "customization"]
TINY_VOCABULARY = 64
_TINY_TEXT = {
    "vocab_size": TINY_VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_TINY_IMAGES = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}


class Model(NamedTuple):
    hub_name: str
    model_type: str
    task: str  # AutoModelFor...

    def load(self, tiny: bool) -> nn.Module:
        loader = getattr(transformers, f"AutoModelFor{self.task}")
        if not tiny:
            return loader.from_pretrained(self.hub_name, dtype=torch.float32)
        sizes = _TINY_IMAGES if self.task == "ImageClassification" else _TINY_TEXT
        return loader.from_config(
            transformers.AutoConfig.for_model(self.model_type, **sizes)
        ).eval()

    def tokens(self, rows: int, length: int, tiny: bool, text: str | None = None) -> Tensor:
        """Real text, since the speed of some kernels depends on their values."""
        if tiny:
            return torch.randint(TINY_VOCABULARY, (rows, 8))
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.hub_name)
        ids = tokenizer(reference_text() if text is None else text, verbose=False).input_ids
        if len(ids) < rows * length:
            raise SystemExit(f"error: the text has {len(ids)} tokens of the {rows * length} needed")
        return torch.tensor(ids[: rows * length]).view(rows, length)


DISTILBERT = Model("distilbert/distilbert-base-uncased", "distilbert", "SequenceClassification")
GPT2 = Model("openai-community/gpt2", "gpt2", "CausalLM")
SMOLLM2 = Model("HuggingFaceTB/SmolLM2-135M-Instruct", "llama", "CausalLM")
RESNET50 = Model("microsoft/resnet-50", "resnet", "ImageClassification")
LANGUAGE_MODELS = {"GPT-2": GPT2, "SmolLM2-135M": SMOLLM2}


def reference_text() -> str:
    paragraphs = (part for chapter in CHAPTERS for part in topics[chapter].split("\n\n"))
    # Chapters repeat one another, and a repeat is trivial to predict.
    return "\n\n".join(dict.fromkeys(" ".join(part.split()) for part in paragraphs))


def images(count: int, side: int, tiny: bool, channels: int = 3) -> Tensor:
    return torch.randn(2, channels, 28, 28) if tiny else torch.randn(count, channels, side, side)
