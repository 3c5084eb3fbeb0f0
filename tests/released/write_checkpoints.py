"""Wrote tests/data/released_v1/checkpoints, with the package of commit a760ab8."""

import copy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import mixprec
from mixprec.compat import ipex, paddle, poptorch
from released.write import MODELS, images, step
from support.ranks import launch

QUANTIZED = ("images_per_row", "images_static", "encoder_fp8", "tied_int8")


class Regression(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.Dropout(0.5), nn.Linear(8, 2))

    def forward(self, x):
        return super().forward(x.to(self[0].weight.dtype)).float().square().mean()


def executor_run():
    model, scaler = Regression(), paddle.amp.GradScaler(init_loss_scaling=8, incr_every_n_steps=3)
    optimizer = torch.optim.AdamW(model.parameters())
    mixprec.master_weights(model, optimizer, torch.float16)
    executor = mixprec.Executor(model, optimizer, iterations=2, replicas=2, scaler=scaler)
    return {"model": model, "optimizer": optimizer, "scaler": scaler, "executor": executor}


def compressed_run():
    model = nn.parallel.DistributedDataParallel(Regression())
    return {"model": model, "compression": mixprec.distributed.compress_gradients(model, "fp8")}


def two_ranks(folder):
    from torch.distributed.fsdp import fully_shard

    sharded = Regression()
    weights = copy.deepcopy(sharded.state_dict())
    run = compressed_run() | {"sharded": fully_shard(sharded)}
    torch.manual_seed(dist.get_rank())
    step(run["model"], torch.optim.SGD(run["model"].parameters()), torch.randn(4, 8))
    mixprec.save_checkpoint(folder / "two_ranks.ckpt", run)
    return run["compression"].state_dict(), weights


def pickle_wrapper(folder):
    wrapper = poptorch.inferenceModel(nn.Linear(4, 2), poptorch.Options().replicationFactor(2))
    torch.save(wrapper, folder / "poptorch.pickle")


class Reconstruction(nn.Linear):
    def forward(self, x):
        return nn.functional.mse_loss(super().forward(x), x)


def pickle_training(folder):
    """Call it from another module, so that the pickle names this one's class."""
    options = poptorch.Options().replicationFactor(2).randomSeed(3)
    wrapper = poptorch.trainingModel(Reconstruction(4, 4), options)
    loader = poptorch.DataLoader(options, torch.randn(8, 4), 2, shuffle=True)
    wrapper(next(iter(loader)))
    losses = list(map(copy.deepcopy(wrapper), copy.deepcopy(loader)))
    torch.save((wrapper, loader, losses), folder / "poptorch_training.pickle")


def main(folder):
    torch.manual_seed(0)
    results = {"two_ranks": launch([two_ranks], arguments={"folder": folder}).results(two_ranks)}
    with mixprec.exact():
        for name in QUANTIZED:
            make, change = MODELS[name]
            model, input = make()
            change(model, input)
            with torch.no_grad():
                results[name] = input, model.eval()(input)
            mixprec.save_checkpoint(folder / f"{name}.ckpt", {"model": model})

    run, input = executor_run(), torch.randn(16, 8)
    run["executor"](input)
    mixprec.save_checkpoint(folder / "executor.ckpt", run)
    states = copy.deepcopy({name: part.state_dict() for name, part in run.items()})
    results["executor"] = states, input, run["executor"](input)

    (model, input), conf = images(), ipex.AmpConf(torch.int8)
    with torch.no_grad():
        with ipex.AutoMixPrecision(conf, "calibration"):
            model(input)
        conf.save(folder / "amp_conf.json")
        with ipex.AutoMixPrecision(conf):
            results["amp_conf"] = model.state_dict(), input, model(input)
    torch.save(results, folder / "results.pt")
    pickle_wrapper(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
