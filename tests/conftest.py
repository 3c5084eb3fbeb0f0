import collections
import gc
import multiprocessing
import warnings
import zlib

import hypothesis
import pytest
import torch

import mixprec
from mixprec._accelerate import advice

# It is given once in a process, so it would fall on whichever test came first.
advice.unchecked.clear()

hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    # The fixtures here only choose settings, so examples may share them.
    suppress_health_check=[
        hypothesis.HealthCheck.function_scoped_fixture,
        hypothesis.HealthCheck.too_slow,
    ],
)
hypothesis.settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=1, help="run one in N of each test's cases")


def pytest_collection_modifyitems(config, items):
    """Each test keeps a case. Its name and torch's version decide which ones."""
    if (one_in := config.getoption("--one-in")) < 1:
        raise pytest.UsageError(f"--one-in must be at least 1, got {one_in}")
    tests = collections.defaultdict(list)
    for item in items:
        tests[item.nodeid.partition("[")[0]].append(item)
    kept = set()
    for name, cases in tests.items():
        step, offset = min(one_in, len(cases)), zlib.crc32(f"{name} {torch.__version__}".encode())
        # A plain stride would fall in step with a cycle of precisions.
        kept.update(x for i, x in enumerate(cases) if (offset + i + i // step) % step == 0)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk all that torch and transformers define.


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=mixprec.backends())
def backend(request):
    """Run the test once on every backend that this machine can use."""
    mixprec.set_backend(request.param)
    yield request.param
    mixprec.set_backend(None)


@pytest.fixture
def set_threads():
    """torch.set_num_threads, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def spawned():
    """Calls a function in a new interpreter, which a file's tests share."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        yield lambda function, *args: pool.apply_async(function, args).get(120)


@pytest.fixture
def forked():
    """Calls a function that returns a tensor in a forked child, and fails if that hangs."""
    if "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("this system cannot fork")

    def call(function, *args):
        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=lambda: sender.send(function(*args).numpy()))
        with warnings.catch_warnings(), sender:
            warnings.simplefilter("ignore", DeprecationWarning)  # Of forking with threads.
            child.start()
        try:
            assert receiver.poll(60), "the child hangs"
            return torch.from_numpy(receiver.recv())
        finally:
            child.kill()
            child.join()

    return call
