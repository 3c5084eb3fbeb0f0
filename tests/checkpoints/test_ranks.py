"""Checkpoints under DDP and FSDP2. Each rank has a folder of its own, as on separate machines."""

import functools
import resource
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import mixprec
from checkpoints.runs import assert_same, draw, new_model, new_run, seed_all, state_of, train
from support.ranks import launch

BATCH = torch.linspace(-1, 1, 12 * 7).view(12, 7)


def own(folder, name):
    return folder / str(dist.get_rank()) / name


def shard(model, group=None):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    mesh = DeviceMesh.from_group(group or dist.group.WORLD, "cpu")
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def straight_and_resumed(path, build, warm_up=0):
    run = build(dist.get_rank())
    train(run, 3)
    mixprec.save_checkpoint(path, run | {"rank": dist.get_rank()})
    saved = state_of(run)
    train(run, 3)
    resumed = build(9)
    train(resumed, warm_up)
    assert mixprec.load_checkpoint(path, resumed) == {"rank": dist.get_rank()}
    train(resumed, 3)
    return saved, state_of(run), state_of(resumed)


def ddp(folder):
    build = functools.partial(new_run, wrap=DistributedDataParallel)
    # DDP's first pass sums three ranks in another order.
    return straight_and_resumed(own(folder, "ddp"), build, warm_up=1)


def masters(folder):
    wrap = functools.partial(DistributedDataParallel, find_unused_parameters=True)
    return straight_and_resumed(own(folder, "masters"), lambda seed: new_run(seed, "bf16", wrap))


def fsdp(folder):
    return straight_and_resumed(own(folder, "fsdp"), lambda seed: new_run(seed, wrap=shard))


def compressed_run(seed, group=None):
    def wrap(model):
        return DistributedDataParallel(model, process_group=group, find_unused_parameters=True)

    run = new_run(seed, wrap=wrap)
    hook = mixprec.distributed.compress_gradients(run["model"], "fp8", scaler=run["scaler"])
    return run | {"compression": hook}


def compressed(folder):
    return straight_and_resumed(own(folder, "compressed"), compressed_run)


def residuals_from_three_to_two_to_three(folder):
    rank, path, residuals = dist.get_rank(), own(folder, "residuals"), []
    for group in (None, dist.new_group([0, 1]), None):
        if group is not None and rank == 2:
            residuals.append(None)
            continue
        run = compressed_run(rank, group)
        if not mixprec.load_checkpoint(path, run, missing_ok=True, group=group):
            train(run, 2)
        mixprec.save_checkpoint(path, run | {"saved": True}, group=group)
        residuals.append(run["compression"].state_dict()["residuals"]["0.weight"])
    return residuals


def two_shards_to_three(folder):
    pair, path, saved = dist.new_group([0, 1]), own(folder, "pair"), None
    if dist.get_rank() < 2:
        run = new_run(dist.get_rank(), wrap=lambda model: shard(model, pair))
        train(run, 2)
        mixprec.save_checkpoint(path, run, group=pair)
        saved = state_of(run), draw()
    run, draws = new_run(9, wrap=shard), []
    for seed in range(2):
        seed_all(seed)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            mixprec.load_checkpoint(path, run)
        draws.append(draw())
    loaded = state_of(run)
    train(run, 1)
    return saved, loaded, draws, str(caught[0].message)


def one_process_to_three_shards(folder):
    plain, path = new_run(0), own(folder, "plain")
    train(plain, 2)
    if dist.get_rank() == 0:
        mixprec.save_checkpoint(path, plain, alone=True)
    expected = state_of(plain), draw()
    run = new_run(9, wrap=shard)
    mixprec.load_checkpoint(path, run)
    return (state_of(run), draw()), expected


class WithLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = new_model()

    def forward(self, inputs):
        return self.inner(inputs).square().mean()


def executor_run(seed):
    torch.manual_seed(seed)
    model = WithLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    executor = mixprec.Executor(model, optimizer, iterations=2, replicas=3)
    return {"model": model, "optimizer": optimizer, "executor": executor}


def executor(folder):
    run = executor_run(0)
    run["executor"](BATCH)
    mixprec.save_checkpoint(own(folder, "executor"), run)
    run["executor"](BATCH)
    return state_of(run)


def unpickled(folder):
    rank, path, layer = dist.get_rank(), own(folder, "unpickled"), torch.nn.Linear(2, 2)
    with (
        mock.patch("mixprec._tools.ranks.pickling", None),
        mock.patch.multiple("pickle", dumps=None, loads=None, Pickler=None, Unpickler=None),
    ):
        mixprec.save_checkpoint(path, {"layer": layer, "own": torch.tensor(rank)})
        with pytest.raises(TypeError, match="on rank 1"):
            mixprec.save_checkpoint(path, {"x": object() if rank == 1 else 0})
        return int(mixprec.load_checkpoint(path, {"layer": layer})["own"])


def failures(folder):
    rank, path, messages = dist.get_rank(), own(folder, "failures"), {}
    mixprec.save_checkpoint(path, new_run(0))
    run = new_run(1)
    before = state_of(run)

    def attempt(name, call, *arguments, **options):
        with pytest.raises((OSError, TypeError, ValueError)) as caught:
            call(*arguments, **options)
        messages[name] = str(caught.value)

    attempt("type", mixprec.save_checkpoint, path, {"x": object() if rank == 1 else 0})
    attempt("names", mixprec.save_checkpoint, path, {f"x{rank}": 0})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    attempt("room", mixprec.save_checkpoint, path, {"x": torch.full((100_000,), rank)})
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    odd = new_run(1, width=3)["model"] if rank == 2 else run["model"]
    attempt("model", mixprec.load_checkpoint, path, {"scaler": run["scaler"], "model": odd})
    if rank == 0:
        path.write_bytes(path.read_bytes()[:-4] + b"oops")
    attempt("corrupt", mixprec.load_checkpoint, path, run)
    assert mixprec.load_checkpoint(own(folder, "moved"), run, missing_ok=True) == {}
    if rank == 1:
        own(folder, "moved").touch()
    attempt("moved", mixprec.load_checkpoint, own(folder, "moved"), run, missing_ok=True)
    assert_same(state_of(run), before)
    return messages


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for rank in "012":
        (folder / rank).mkdir()
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    scenarios = [ddp, masters, fsdp, two_shards_to_three, one_process_to_three_shards, failures]
    scenarios += [executor, compressed, residuals_from_three_to_two_to_three, unpickled]
    return launch(
        scenarios, ranks=3, arguments={"folder": folder}, imports=["torch.distributed.fsdp"]
    )


@pytest.mark.parametrize("scenario", [ddp, masters, fsdp, compressed])
def test_the_same_ranks_resume_bit_identically(ranks, folder, scenario):
    for _, straight, resumed in ranks.results(scenario):
        assert_same(resumed, straight)
    assert not (folder / "1" / scenario.__name__).exists()


@pytest.mark.parametrize("scenario", [ddp, fsdp])
def test_one_process_resumes_what_three_saved(ranks, folder, scenario):
    run = new_run(9)
    with pytest.warns(UserWarning, match="saved by 3 ranks.*'shuffle'"):
        assert mixprec.load_checkpoint(folder / "0" / scenario.__name__, run) == {"rank": 0}
    assert_same(state_of(run), ranks.results(scenario)[0][0])


def test_more_ranks_get_the_same_state_and_streams_of_their_own(ranks):
    results = ranks.results(two_shards_to_three)
    for saved, loaded, (first, second), warning in results:
        assert_same(loaded, results[0][0][0])
        assert first == second
        assert saved is None or first == saved[1]
        assert "those of rank 0" in warning
    assert len({number for _, _, draws, _ in results for number in draws[0]}) == 9


def test_the_mean_error_feedback_survives_a_change_of_ranks(ranks):
    stages = zip(*ranks.results(residuals_from_three_to_two_to_three), strict=True)
    first, *later = (torch.stack([r for r in stage if r is not None]).mean(0) for stage in stages)
    assert first.norm() > 0
    for mean in later:
        assert (mean - first).norm() < 1e-6 * first.norm()


def test_an_executor_resumes_in_one_process(ranks, folder):
    expected, run = ranks.results(executor)[0], executor_run(9)
    mixprec.load_checkpoint(folder / "0" / "executor", run)
    run["executor"](BATCH)
    assert run["executor"].state_dict() == expected["executor"]
    torch.testing.assert_close(run["model"].state_dict(), expected["model"])


def test_ranks_exchange_no_pickle(ranks):
    assert ranks.results(unpickled) == [0, 1, 2]


def test_shards_resume_what_one_process_saved(ranks):
    for loaded, expected in ranks.results(one_process_to_three_shards):
        assert_same(loaded, expected)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("type", "on rank 1: x: the type object cannot be stored"),
        ("names", "ranks 0 and 1 disagree on the entry 'x0'"),
        ("room", "on rank 0: File too large"),
        ("model", "on rank 2: 'model' does not match"),
        ("corrupt", "do not match their checksum"),
        ("moved", "rank 1 has this file"),
    ],
)
def test_every_rank_learns_of_a_failure(ranks, name, cause):
    for messages in ranks.results(failures):
        assert cause in messages[name]
