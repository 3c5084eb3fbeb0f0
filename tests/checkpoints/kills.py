"""Runs examples/resumable.py on two ranks on loopback, with kills. Prints the outcomes as JSON.

The ranks are forks, which saves importing torch each time. There is no torchrun, since it would
end the surviving rank itself.
"""

import contextlib
import io
import itertools
import json
import multiprocessing
import os
import runpy
import signal
import sys
import time
from pathlib import Path

import torch
import torch._dynamo  # The optimizer would import it in each fork.
import torch.distributed as dist

import mixprec  # noqa: F401


def die_at(owner, name, call):
    real, calls = getattr(owner, name), itertools.count(1)

    def deadly(*arguments):
        if next(calls) == call:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments)

    setattr(owner, name, deadly)


def run_rank(rank, folder, rendezvous, death):
    os.environ.update(RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    start = dist.init_process_group
    dist.init_process_group = lambda backend, timeout: start(
        backend, f"file://{rendezvous}", timeout, world_size=2, rank=rank
    )
    torch.set_num_threads(1)
    if death:
        die_at(*death)
    sys.argv[1:] = [str(folder / "run.ckpt"), "--steps=12", "--save-every=3", "--timeout=120"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            runpy.run_path("examples/resumable.py", run_name="__main__")
        except RuntimeError as error:
            print("error:", error)
    Path(f"{rendezvous}.{rank}").write_text(output.getvalue())


def run_job(folder, name, deaths=(None, None)):
    folder.mkdir(exist_ok=True)
    rendezvous, fork = folder.parent / name, multiprocessing.get_context("fork")
    ranks = [
        fork.Process(target=run_rank, args=(rank, folder, rendezvous, death))
        for rank, death in enumerate(deaths)
    ]
    start = time.monotonic()
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    logs = [path.read_text() for path in sorted(folder.parent.glob(f"{name}.[01]"))]
    return {"logs": logs, "seconds": time.monotonic() - start, "files": os.listdir(folder)}


if __name__ == "__main__":
    root = Path(sys.argv[1])
    jobs = {
        "straight": run_job(root / "a", "straight"),
        "in a step": run_job(root / "b", "step", [None, (torch.Tensor, "backward", 5)]),
        # A save syncs the file and then its folder, so this is before the second rename.
        "in a save": run_job(root / "b", "save", [(os, "fsync", 3), None]),
        "resumed": run_job(root / "b", "resumed"),
    }
    print(json.dumps(jobs))
