"""Running one code sample, beside local stand-ins for what it would download or be given."""

import os
import shutil
import textwrap

from support.process import ROOT

HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IPEX_CHECKPOINT = "written_by_ipex.pt"
# What torchrun sets for a single rank. Port 0 is any free one.
ONE_RANK = {
    "RANK": "0",
    "WORLD_SIZE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",
    "GLOO_SOCKET_IFNAME": "lo",
}


def write_tiny_model(folder):
    """A folder with a model's name is read in place of the hub."""
    import tokenizers
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 8}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def run(page, line, code, folder):
    os.chdir(folder)
    if HUB_MODEL in code:
        write_tiny_model(HUB_MODEL)
    if IPEX_CHECKPOINT in code:
        shutil.copy(ROOT / "tests/data/ipex-2.8-fp8-state.pt", IPEX_CHECKPOINT)
    if "init_process_group" in code:
        os.environ.update(ONE_RANK)
    # The blank lines make a traceback name the page's own line.
    exec(compile("\n" * line + textwrap.dedent(code), page, "exec"), {"__name__": "__main__"})
