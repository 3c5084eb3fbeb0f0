"""fp8 training that goes on from its last checkpoint. Run it alone or under torchrun."""

import argparse
import datetime
import hashlib
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import mixprec

BATCH, FEATURES = 96, 64


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="the file to resume from and to write")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--timeout", type=float, default=60, help="seconds to wait for a rank")
    return parser.parse_args()


def batch_for(step: int, rank: int, ranks: int) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's share of a batch that depends on the step alone, so any ranks can resume."""
    inputs = torch.randn(BATCH, FEATURES, generator=torch.Generator().manual_seed(step))
    inputs = inputs.tensor_split(ranks)[rank]
    return inputs, inputs[:, :10].argmax(dim=1)


def main() -> None:
    arguments = parse_arguments()
    rank, ranks = 0, 1
    if "RANK" in os.environ:
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=arguments.timeout))
        rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(FEATURES, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 10))
    mixprec.convert(model, "fp8", recipe=mixprec.DelayedScaling())
    optimizer = torch.optim.AdamW(model.parameters())
    if ranks > 1:
        mixprec.distributed.reduce_amax_at_each_step(model, optimizer)
        model = nn.parallel.DistributedDataParallel(model)

    objects = {"model": model, "optimizer": optimizer}
    done = mixprec.load_checkpoint(arguments.checkpoint, objects, missing_ok=True).get("step", 0)
    print(f"rank {rank} of {ranks}, process {os.getpid()}, starts after step {done}", flush=True)
    for step in range(done + 1, arguments.steps + 1):
        inputs, labels = batch_for(step, rank, ranks)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        if step % arguments.save_every == 0:
            mixprec.save_checkpoint(arguments.checkpoint, objects | {"step": step})
            print(f"saved step {step}, loss {loss.item():.4f}", flush=True)

    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    print(f"finished with weights {hashlib.sha256(weights).hexdigest()[:16]}", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
