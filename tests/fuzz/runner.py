"""Runs the fuzzers side by side: PYTHONPATH=tests python -m fuzz --seconds 600.

A case depends on its seed alone. Cases run in a worker, so that a crash has a seed too.
"""

import argparse
import faulthandler
import importlib
import itertools
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FUZZERS = ("operators", "calibrations", "checkpoints")
CASE_CPU_SECONDS = 20
CASE_SECONDS = 300
CASE_BYTES = 512 << 20
WORKER_BYTES = 6 << 30
SPAWN = multiprocessing.get_context("spawn")


def complain(name, seed, problem):
    print(f"{problem}\nRepeat it: make fuzz ARGS='{name} --seed {seed} --cases 1'\n", flush=True)


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def run_case(cases, seed, folder):
    import torch

    rng, before = random.Random(seed), peak_bytes()
    torch.manual_seed(seed)
    # Either timer ends the process, even inside native code.
    signal.setitimer(signal.ITIMER_PROF, CASE_CPU_SECONDS)
    signal.setitimer(signal.ITIMER_REAL, CASE_SECONDS)
    case = rng.choice(cases)
    with tempfile.TemporaryDirectory(dir=folder) as own:
        accepted = case(rng, Path(own))
    assert peak_bytes() - before < CASE_BYTES, f"it took {peak_bytes() - before} more bytes"
    return f"{case.__name__} {'accepted' if accepted else 'refused'}"


def work(name, seed, end_seed, end_time, failures, folder):
    faulthandler.enable()
    cases = importlib.import_module(f"fuzz.{name}").CASES
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (WORKER_BYTES, WORKER_BYTES))
    outcomes, places = Counter(), set()
    while seed.value < end_seed and time.time() < end_time:
        try:
            outcomes[run_case(cases, seed.value, folder)] += 1
        except Exception as error:
            failures.value += 1
            frames = traceback.extract_tb(error.__traceback__)
            if (place := (type(error), *(frame.lineno for frame in frames))) not in places:
                places.add(place)
                complain(name, seed.value, traceback.format_exc(-6))
        seed.value += 1
    print(f"{name}: {dict(sorted(outcomes.items()))}; {time.process_time():.0f} s of CPU")


def supervise(name, options):
    """Returns the number of failures."""
    seed, failures = SPAWN.RawValue("q", options.seed), SPAWN.RawValue("q", 0)
    ends = options.seed + options.cases, time.time() + options.seconds
    with tempfile.TemporaryDirectory() as folder:
        while seed.value < ends[0] and time.time() < ends[1]:
            worker = SPAWN.Process(target=work, args=(name, seed, *ends, failures, folder))
            worker.start()
            worker.join()
            if code := worker.exitcode:
                complain(name, seed.value, signal.strsignal(-code) if code < 0 else f"exit {code}")
                failures.value += 1
                seed.value += 1
    print(f"{name}: {seed.value - options.seed} cases from {options.seed}, {failures.value} failed")
    return failures.value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(FUZZERS))
    parser.add_argument("--seed", type=int, default=random.getrandbits(40), help="the first one")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--cases", type=int, default=1 << 40)
    options = parser.parse_args()
    if unknown := set(options.names) - set(FUZZERS):
        parser.error(f"there is no fuzzer {unknown.pop()!r}")
    os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="critical")
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", OMP_WAIT_POLICY="passive")
    with ThreadPoolExecutor() as pool:
        sys.exit(any([*pool.map(supervise, options.names or FUZZERS, itertools.repeat(options))]))
