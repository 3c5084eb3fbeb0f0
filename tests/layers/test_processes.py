import subprocess
import sys

import pytest
import torch
from torch import nn

import mixprec
from layers import workers
from layers.common import Tagged, batch, mlp, train
from support.one_rank import one_rank
from support.same import assert_same, cloned_state

TIMEOUT = 120


def test_resume_in_a_new_process_is_bit_identical(spawned, tmp_path):
    model, optimizer = workers.training_setup(seed=0)
    train(model, optimizer, range(10))
    path = tmp_path / "checkpoint.pt"
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    spawned(workers.resume, path, torch.get_num_threads())
    train(model, optimizer, range(10, 20))
    resumed = torch.load(path, weights_only=True)
    assert_same(resumed["model"], model.state_dict())
    assert_same(resumed["optimizer"]["state"], optimizer.state_dict()["state"])


def test_generated_class_reaches_a_spawned_worker(spawned):
    model = mixprec.convert(nn.Sequential(Tagged(12, 7), nn.Linear(7, 3)), "fp8")
    expected = workers.call(model)
    assert spawned(workers.call, model) == expected


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.usefixtures("forked")
def test_forked_data_loader_worker():
    model = mixprec.convert(mlp(), "fp8").requires_grad_(False)
    x = batch(rows=4096)
    expected = model(x)
    loader = torch.utils.data.DataLoader(
        [x],
        batch_size=None,
        collate_fn=model,
        num_workers=1,
        multiprocessing_context="fork",
        timeout=TIMEOUT,
    )
    torch.testing.assert_close(list(loader), [expected], rtol=1e-3, atol=1e-3)


def test_distributed_wrapper_trains_like_the_bare_model():
    wrapped, optimizer = workers.training_setup(seed=0)
    with one_rank():
        train(nn.parallel.DistributedDataParallel(wrapped), optimizer, range(3))
    bare, optimizer = workers.training_setup(seed=0)
    train(bare, optimizer, range(3))
    assert_same(cloned_state(wrapped), cloned_state(bare))


def test_import_installs_no_hook_and_loads_no_optional_package():
    program = (
        "import sys, mixprec\n"
        "from torch.optim.optimizer import _global_optimizer_post_hooks as hooks\n"
        "assert not hooks and 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=TIMEOUT)
