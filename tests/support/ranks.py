"""Running scenarios on several ranks. Imports are slow, so ranks run them all, on Linux as forks.

A scenario is a top-level function of a test module. Every rank calls it with the default gloo
group ready, one thread and seed 0, and it returns anything that ``torch.save`` takes:

    @pytest.fixture(scope="module")
    def ranks():
        return launch([train, validate], ranks=2)

    def test_training(ranks):
        first, second = ranks.results(train)
"""

import datetime
import gc
import importlib.util
import inspect
import multiprocessing.connection
import os
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

TESTS = Path(__file__).resolve().parents[1]


@dataclass
class Outcomes:
    # By scenario name, each rank's (result, traceback or None).
    by_name: dict
    log: str

    def errors(self, scenario):
        """Each rank's traceback, or None where the scenario returned."""
        return [error for _, error in self.by_name[scenario.__name__]]

    def results(self, scenario):
        """What each rank returned. It fails if any rank did not."""
        errors = [f"rank {r}: {error}" for r, error in enumerate(self.errors(scenario)) if error]
        assert not errors, "\n".join([*errors, self.log[-4000:]])
        return [result for result, _ in self.by_name[scenario.__name__]]


def launch(scenarios, ranks=2, *, arguments=None, imports=(), timeout=300, collective_timeout=60):
    """Call each scenario with the ``arguments`` that it names, on ranks that talk on loopback.

    Each scenario gets a new default group, so one that fails does not spoil the next.
    ``imports`` names slow modules that scenarios import, to load them once for all ranks.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        places = [(inspect.getfile(scenario), scenario.__name__) for scenario in scenarios]
        torch.save((places, arguments or {}, collective_timeout), folder / "job")
        log = _python([__file__, name, ranks, timeout, *imports], timeout + 120).stdout
        by_name = {
            scenario: [_outcome(folder / f"{scenario}.{rank}") for rank in range(ranks)]
            for _, scenario in places
        }
    return Outcomes(by_name, log)


def torchrun(script, *arguments, ranks=2, timeout=300):
    """Run a script on loopback, with one thread for each rank. stdout includes stderr."""
    command = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return _python([*command, script, *arguments], timeout)


def _python(arguments, timeout):
    command = [sys.executable, *map(str, arguments)]
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    paths = [str(TESTS), *(os.path.abspath(path) for path in inherited if path)]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("MIXPREC_")} | {
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONSAFEPATH": "1",  # The script's neighbours must not hide other modules.
    }
    if sys.platform != "win32":  # There, gloo takes the address of the host's name.
        environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            log, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.terminate()  # torchrun then ends its ranks.
            log = process.communicate()[0] + f"\nstopped after {timeout} s"
    return subprocess.CompletedProcess(command, process.returncode, log)


def _outcome(path):
    if not path.exists():
        return None, "the rank ended before the scenario did"
    return torch.load(path, weights_only=False)


def _import(file):
    name = "scenarios_of_" + Path(file).stem
    if name not in sys.modules:
        specification = importlib.util.spec_from_file_location(name, file)
        sys.modules[name] = importlib.util.module_from_spec(specification)
        specification.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _run_rank(folder, rank, ranks, places, arguments, seconds):
    store = dist.FileStore(str(folder / "store"), -1)
    for file, name in places:
        scenario = getattr(_import(file), name)
        own_store = dist.PrefixStore(name, store)
        # A rank may have left the last scenario long before the others.
        own_store.set(f"ready {rank}", "")
        own_store.wait([f"ready {other}" for other in range(ranks)])
        limit = datetime.timedelta(seconds=seconds)
        dist.init_process_group("gloo", store=own_store, rank=rank, world_size=ranks, timeout=limit)
        torch.set_num_threads(1)
        torch.manual_seed(0)
        try:
            wanted = inspect.signature(scenario).parameters
            outcome = scenario(**{key: arguments[key] for key in wanted}), None
        except Exception:
            outcome = None, traceback.format_exc()
        torch.save(outcome, folder / f"{name}.{rank}")
        if dist.is_initialized():
            dist.destroy_process_group()


def _fork_ranks(folder, ranks, timeout, imports):
    job = torch.load(folder / "job", weights_only=False)
    for name in ("torch._dynamo", *imports):  # Every optimizer imports the first.
        importlib.import_module(name)
    for file, _ in job[0]:
        _import(file)
    gc.freeze()  # A collection would copy all that was imported into each fork.
    # Windows cannot fork, and the system libraries of macOS may crash after it.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    deadline = time.monotonic() + timeout
    processes = [
        context.Process(target=_run_rank, args=(folder, r, ranks, *job)) for r in range(ranks)
    ]
    for process in processes:
        process.start()
    running = {process.sentinel: process for process in processes}
    while running and not any(process.exitcode for process in processes):
        ended = multiprocessing.connection.wait(running, deadline - time.monotonic())
        if not ended:
            break
        for sentinel in ended:
            running.pop(sentinel).join()
    print("exit codes, or None for a rank that is stopped now:", [p.exitcode for p in processes])
    for process in running.values():
        process.kill()


if __name__ == "__main__":
    _fork_ranks(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), sys.argv[4:])
