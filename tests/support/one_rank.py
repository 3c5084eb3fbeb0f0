"""DistributedDataParallel in this process, with a hook that shows whether it is averaging."""

import contextlib
import tempfile

import torch
import torch.distributed as dist


@contextlib.contextmanager
def one_rank():
    with tempfile.TemporaryDirectory() as folder:  # Windows has no HashStore.
        dist.init_process_group(
            "gloo", store=dist.FileStore(f"{folder}/store"), rank=0, world_size=1
        )
        try:
            yield
        finally:
            dist.destroy_process_group()


def halve(_, bucket):
    done = torch.futures.Future()
    done.set_result(bucket.buffer() / 2)
    return done


def halving(model, **options):
    """A wrapper whose gradients are half of the model's own."""
    wrapper = torch.nn.parallel.DistributedDataParallel(model, **options)
    wrapper.register_comm_hook(None, halve)
    return wrapper
