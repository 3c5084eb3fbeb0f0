"""Rehearse failures on two "machines": network namespaces joined by a virtual cable.

It trains examples/resumable.py undisturbed, then with a killed rank, then with a cut link, and
resumes after each. It needs Linux, root and `ip`, and leaves the host's own network alone.
"""

import argparse
import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

SCRIPT = Path(__file__).resolve().with_name("resumable.py")
NAMES = [f"mixprec-{os.getpid()}-{index}" for index in range(2)]
ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # Reserved for examples, and seen only in the namespaces.
LINK = "cable"
PATIENCE = 300
_ports = itertools.count(29500)


def ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


@contextlib.contextmanager
def network() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in NAMES:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {NAMES[0]} link add {LINK} type veth peer name {LINK} netns {NAMES[1]}")
        for name, address in zip(NAMES, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev {LINK}")
            ip(f"-n {name} link set lo up")
            ip(f"-n {name} link set {LINK} up")
        yield


class Machine:
    """One torchrun, in a namespace and a working directory of its own."""

    def __init__(self, index: int, folder: Path, port: int, options: list[str]) -> None:
        folder = folder / str(index)
        folder.mkdir(parents=True, exist_ok=True)
        self.log = folder / "log"
        command = ["ip", "netns", "exec", NAMES[index], sys.executable]
        command += ["-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={index}"]
        command += ["--nproc-per-node=1", f"--master-addr={ADDRESSES[0]}", f"--master-port={port}"]
        command += [str(SCRIPT), str(folder / "run.ckpt"), *options]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": LINK, "OMP_NUM_THREADS": "1"}
        with open(self.log, "w") as log:
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    def wait_for(self, pattern: str) -> str:
        deadline = time.monotonic() + PATIENCE
        while True:
            ended = self.process.poll() is not None or time.monotonic() > deadline
            if found := re.search(pattern, self.log.read_text()):
                return found[1]
            if ended:
                sys.exit(f"{pattern!r} did not appear in:\n{self.log.read_text()}")
            time.sleep(0.01)

    def stop(self) -> None:
        self.process.terminate()  # torchrun then ends its rank.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(40)  # It gives the rank 30 s, and is deaf in its own exit barrier.
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def job(folder: Path, options: list[str]) -> Iterator[list[Machine]]:
    port, machines = next(_ports), []
    with contextlib.ExitStack() as stack:
        for index in range(2):
            machines.append(Machine(index, folder, port, options))
            stack.callback(machines[-1].stop)
        yield machines


def finish(folder: Path, options: list[str]) -> set[str]:
    with job(folder, options) as machines:
        start = machines[0].wait_for(r"starts after step (\d+)")
        weights = {machine.wait_for(r"finished with weights (\w+)\n") for machine in machines}
        if any(machine.process.wait(PATIENCE) for machine in machines):
            sys.exit(
                "torchrun failed after training:\n" + "".join(m.log.read_text() for m in machines)
            )
    print(f"  from step {start}, the ranks finish with the weights {weights}", flush=True)
    return weights


def kill_rank_1(machines: list[Machine]) -> list[Machine]:
    os.kill(int(machines[1].wait_for(r"process (\d+),")), signal.SIGKILL)
    return machines[:1]


def cut_link(machines: list[Machine]) -> list[Machine]:
    ip(f"-n {NAMES[1]} link set {LINK} down")
    return machines


def disturb(
    folder: Path, options: list[str], fault: Callable[[list[Machine]], list[Machine]]
) -> None:
    with job(folder, options) as machines:
        machines[0].wait_for(r"saved step (\d+)")
        time.sleep(0.05)
        start = time.monotonic()
        survivors = fault(machines)
        errors = [machine.wait_for(r"\[rank\d\]: ([\w.]*Error: .*)\n") for machine in survivors]
        print(f"  errors after {time.monotonic() - start:.1f} s:", *errors, sep="\n    ")
        for machine in survivors:
            code, seconds = machine.process.wait(PATIENCE), time.monotonic() - start
            print(f"  a torchrun had ended with status {code} after {seconds:.1f} s", flush=True)
    ip(f"-n {NAMES[1]} link set {LINK} up")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", default="400")
    parser.add_argument("--timeout", default="10", help="seconds to wait for a rank")
    arguments = parser.parse_args()
    if os.geteuid() != 0:
        parser.error("making network namespaces needs root")
    options = ["--steps", arguments.steps, "--timeout", arguments.timeout]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # So that it cleans up.
    with tempfile.TemporaryDirectory() as name, network():
        print("undisturbed", flush=True)
        expected = finish(Path(name, "undisturbed"), options)
        for fault in (kill_rank_1, cut_link):
            print(fault.__name__.replace("_", " "), flush=True)
            folder = Path(name, fault.__name__)
            disturb(folder, options, fault)
            if finish(folder, options) != expected or len(expected) != 1:
                sys.exit("the weights differ")
    print("both resumed runs reached the undisturbed run's weights, bit for bit")


if __name__ == "__main__":
    main()
