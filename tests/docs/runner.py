"""Running one code sample, beside local stand-ins for what it would download or be given."""

import os
import shutil
import textwrap

import huggingface_hub.constants

from mixprec._tools.compare import trials
from support.process import ROOT

# The hub's models that samples name, and the architecture of each one's stand-in.
HUB_MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "LlamaForCausalLM",
    "sentence-transformers/all-MiniLM-L6-v2": "BertModel",
}
IPEX_CHECKPOINT = "written_by_ipex.pt"
# What torchrun sets for a single rank. Port 0 is any free one.
ONE_RANK = {
    "RANK": "0",
    "WORLD_SIZE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",
    "GLOO_SOCKET_IFNAME": "lo",
}


def write_tiny_model(folder, architecture):
    """A folder with a model's name is read in place of the hub."""
    import tokenizers
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 8}
    model_class = getattr(transformers, architecture)
    config = model_class.config_class(num_hidden_layers=1, num_attention_heads=2, **sizes)
    model_class(config).save_pretrained(folder)
    vocabulary = {"<pad>": 0, "?": 1, "is": 2, ".": 3}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    tokenizer.save_pretrained(folder)


def run(page, line, code, folder):
    os.chdir(folder)
    trials.BUDGET_SECONDS = 0
    # The environment variable would come too late: the fork server has imported the package.
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    for name, architecture in HUB_MODELS.items():
        if name in code:
            write_tiny_model(name, architecture)
    if IPEX_CHECKPOINT in code:
        shutil.copy(ROOT / "tests/data/ipex-2.8-fp8-state.pt", IPEX_CHECKPOINT)
    if "init_process_group" in code:
        os.environ.update(ONE_RANK)
    # The blank lines make a traceback name the page's own line.
    exec(compile("\n" * line + textwrap.dedent(code), page, "exec"), {"__name__": "__main__"})
