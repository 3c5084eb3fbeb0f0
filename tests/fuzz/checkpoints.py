"""Damaged checkpoints: training runs, state dicts and pretrained folders."""

import copy
import functools
import json
import shutil
import tempfile
import warnings
from pathlib import Path

import safetensors.torch
import torch

import mixprec
from checkpoints.runs import assert_same, new_run, state_of, train
from fuzz import mutations
from fuzz.mutations import accepts, mutated_bytes, mutated_json, mutated_json_file
from mixprec._tools.checkpoints import container
from mixprec._tools.checkpoints.random_state import GENERATORS
from pretrained.checkpoints import edit_json, edit_tensors, llama, shard, tiny
from pretrained.published import DYNAMIC_FP8, write_compressed, write_fp8, write_gptq
from support.mixtures import experts, routed
from support.quantized import mlp, quantized_copy, snapshot, tied_model, tiny_gpt2, tokens


def made_once(write):
    """Turns a function that fills a folder into one that returns its files, by name."""

    @functools.cache
    def files(kind):
        with tempfile.TemporaryDirectory() as folder, torch.random.fork_rng([]):
            torch.manual_seed(0)
            write(Path(folder), kind)
            return {file.name: file.read_bytes() for file in sorted(Path(folder).iterdir())}

    return files


@made_once
def saved_run(folder, mode):
    run = new_run(0, mode)
    train(run, 2)
    values = [torch.eye(2).to_sparse(), torch.ones(2).numpy(), b"a", 1j, torch.int8, {3}, (1.5,)]
    mixprec.save_checkpoint(folder / "run", run | {"values": values})


def training_run(rng, folder):
    mode = rng.choice(["fp8", "bf16", "fp16", "stochastic"])
    data, path = saved_run(mode)["run"], folder / "run.ckpt"
    end = container.PREAMBLE.size + container.PREAMBLE.unpack_from(data)[2]
    if rng.random() < 0.15:
        path.write_bytes(mutated_bytes(rng, data, container.PREAMBLE.size))
    else:  # With a right checksum, or nothing behind that check would be reached.
        index = mutated_json(rng, json.loads(data[container.PREAMBLE.size : end]))
        path.write_bytes(container.head_of(index) + data[end:])
    run = new_run(1, mode)
    train(run, rng.randrange(2))

    def state():
        return state_of(run), [generator.get() for generator in GENERATORS.values()]

    before = state()
    if not (accepted := accepts(lambda: mixprec.load_checkpoint(path, run), path)):
        assert_same(state(), before)
    return accepted


def loads_damaged(rng, model, state, keys):
    """A state dict knows no file, so an error must name the layer."""
    key, before = rng.choice(keys), snapshot(model)
    if rng.random() < 0.2:
        state[key] = mutations.unusual_tensor(rng, state[key])
    else:
        mutations.mutate_entry(rng, state, key)
    load = functools.partial(model.load_state_dict, state, False, assign=rng.random() < 0.3)
    # The first and the last layer of the tied model share a weight.
    if not (accepted := accepts(load, f'"{key.split(".")[0]}.', "its tie", errors=RuntimeError)):
        assert snapshot(model) == before
    return accepted


def int4_state(rng):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the model is no language model")
        saved, model = (mixprec.quantize(torch.nn.Sequential(experts()), "int4") for _ in range(2))
    state = copy.deepcopy(saved.state_dict())
    accepted = loads_damaged(rng, model, state, list(state))
    assert model[0](*routed(3)).shape == (3, 64)
    return accepted


def quantized_state(rng, folder):
    precision, activations = rng.choice(["int8", "fp8"]), rng.choice(["dynamic", "static", None])
    if activations != "static" and rng.random() < 0.4:
        return int4_state(rng)
    state = copy.deepcopy(
        quantized_copy(tied_model(), precision, activations, tokens()).state_dict()
    )
    model = mixprec.quantize(tied_model(), precision)
    accepted = loads_damaged(rng, model, state, list(state))
    assert model(tokens()).shape == (3, 5, 50)
    return accepted


def delayed_state(rng, folder):
    def step(model):
        model(torch.randn(2, 33)).sum().backward()
        mixprec.update_scales(model)
        return model

    recipes = [mixprec.DelayedScaling(amax_history_len=rng.randint(1, 4)) for _ in range(2)]
    saved, model = (step(mixprec.convert(mlp(), "fp8", recipe)) for recipe in recipes)
    state = saved.state_dict()
    accepted = loads_damaged(rng, model, state, [key for key in state if "amax" in key])
    step(model)
    return accepted


_INT8 = {"type": "int", "num_bits": 8, "symmetric": True, "strategy": "channel"}
_STATIC = _INT8 | {"strategy": "tensor", "dynamic": False}
_SECTIONS = {
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [8, 8]},
    "compressed": {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "ignore": ["re:.*lm_head"],
        "config_groups": {
            "all": {"targets": ["Linear"], "weights": _INT8, "input_activations": _STATIC}
        },
    },
}


def mixture():
    sizes = {"hidden_size": 64, "intermediate_size": 40, "num_hidden_layers": 1}
    return tiny("MixtralForCausalLM", **sizes, num_key_value_heads=2, num_local_experts=2)


_AWQ = Path(__file__).parents[1] / "data/auto_round/auto_awq"
_PUBLISHED = {
    "awq": lambda folder: shutil.copytree(_AWQ, folder, dirs_exist_ok=True),
    "gptq-experts": lambda folder: write_gptq(folder, mixture(), desc_act=True),
    "fp8-experts": lambda f: write_fp8(
        f, "block", "scale", DYNAMIC_FP8, e8m0=True, model=mixture()
    ),
    "w4a16": lambda folder: write_compressed(folder, "W4A16_ASYM"),
    "own-int4": lambda folder: mixprec.quantize(mixture(), "int4").save_pretrained(folder),
}


@made_once
def saved_folder(folder, kind):
    if kind in _PUBLISHED:
        _PUBLISHED[kind](folder)
        return

    def publish(tensors):
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            rows, cols = tensors[key].shape
            if kind == "fp8":
                tensors[key] = tensors[key].to(torch.float8_e4m3fn)
                tensors[key + "_scale_inv"] = torch.ones(rows // 8, cols // 8)
            else:
                tensors[key] = (tensors[key] * 100).to(torch.int8)
                tensors[key + "_scale"] = torch.ones(rows, 1)
                tensors[key.replace("weight", "input_scale")] = torch.ones(1)

    if kind in ("tied", "own"):
        model = tiny_gpt2()
    else:
        model = llama(hidden_size=16, intermediate_size=24, num_hidden_layers=1)
    (mixprec.quantize(model) if kind == "own" else model).save_pretrained(folder)
    if kind == "sharded":
        shard(folder, lambda key: len(key) % 2)
    elif kind in _SECTIONS:
        edit_tensors(folder, publish)
        edit_json(folder / "config.json", lambda c: c.update(quantization_config=_SECTIONS[kind]))


def mutated_safetensors(rng, data):
    end = 8 + int.from_bytes(data[:8], "little")
    match rng.randrange(4):
        case 0:
            return mutated_bytes(rng, data, end)
        case 1:
            header = json.dumps(mutated_json(rng, json.loads(data[8:end]))).encode()
            return len(header).to_bytes(8, "little") + header + data[end:]
    tensors = dict(sorted(safetensors.torch.load(data).items()))
    mutations.mutate_entry(rng, tensors, rng.choice(list(tensors)))
    return safetensors.torch.save(tensors)


def pretrained_folder(rng, folder):
    kind = rng.choice(["tied", "own", "sharded", *_SECTIONS, *_PUBLISHED])
    files = saved_folder(kind)
    damaged = rng.choice([*files, *(name for name in files if "generation" not in name)])
    for name, data in files.items():
        if name == damaged and name.endswith(".json"):
            data = mutated_json_file(rng, json.loads(data))
        elif name == damaged:
            data = mutated_safetensors(rng, data)
        (folder / name).write_bytes(data)
    precision = rng.choice(
        ["bf16", None if kind in _PUBLISHED else "fp8" if kind == "fp8" else "int8"]
    )
    load = functools.partial(mixprec.from_pretrained, folder, precision)
    return accepts(load, folder, errors=(ValueError, OSError))


CASES = [training_run, training_run, quantized_state, delayed_state, *[pretrained_folder] * 3]
