"""A compiled int8 model trains through Trainer, the scaler, DDP, FSDP2 and the executor."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import mixprec
from optim.test_trainers import _undo_accelerate, trainer_for  # noqa: F401
from support.architectures import build
from support.contract import relative_error
from support.ranks import launch
from support.same import assert_same

pytestmark = pytest.mark.filterwarnings("error:the compiled", "ignore:.*pin_memory")


def llama():
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 1, "intermediate_size": 256, "tie_word_embeddings": True}
    return build("LlamaForCausalLM", **sizes).train()


def flat(model):
    return torch.cat([x.flatten() for x in model.state_dict().values()])


def test_trainer_accumulates_clips_and_resumes(tmp_path):
    def train(model, checkpoint=None, **options):
        callback = mixprec.master_weights_callback("transformers", state_bits=8)
        trainer = trainer_for(model, tmp_path, **{"callbacks": [callback]} | options)
        return trainer.train(checkpoint).training_loss, model

    def ours():
        return mixprec.compile(mixprec.convert(llama(), "int8"), logits=False)

    expected, stock = train(llama(), callbacks=[], bf16=False)
    loss, model = train(ours())
    assert loss == pytest.approx(expected, rel=2e-3)
    start = flat(llama())
    assert relative_error(flat(model) - start, (flat(stock) - start).double()) < 0.25
    assert_same(train(ours(), str(tmp_path / "checkpoint-2"))[1].state_dict(), model.state_dict())


def test_the_scaler_sees_an_overflow():
    model = mixprec.compile(mixprec.convert(llama(), "int8"), logits=False)
    optimizer, ids = optim.AdamW(model.parameters()), torch.randint(50, (2, 6))
    mixprec.master_weights(model, optimizer, state_bits=8)
    scaler, before = mixprec.GradScaler(init_scale=2.0**127), flat(model)
    for gain, steps in (1e3, False), (1e-30, True):
        optimizer.zero_grad()
        scaler.scale(gain * model(ids, labels=ids).loss).backward()
        scaler.minimize(optimizer)
        assert torch.equal(flat(model), before) != steps and flat(model).isfinite().all()


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.block = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 96), nn.GELU())
        self.head = nn.Linear(96, 10)

    def forward(self, input, labels):
        return F.cross_entropy(self.head(self.block(input)), labels)


def fused():
    return mixprec.compile(mixprec.convert(Classifier(), "int8"))


def batch(rank=None):
    torch.manual_seed(1)
    whole = torch.randn(32, 64), torch.randint(10, (32,))
    return whole if rank is None else [x.chunk(2)[rank] for x in whole]


def moved(model, wrapper=None, rank=None):
    optimizer = optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (wrapper or model)(*batch(rank)).backward()
        optimizer.step()
    whole = [x.full_tensor() if hasattr(x, "full_tensor") else x for x in model.parameters()]
    return torch.cat([x.detach().flatten() for x in whole]) - flat(Classifier())


def under_ddp():
    model = fused()
    return moved(model, DistributedDataParallel(model), torch.distributed.get_rank())


def under_fsdp():
    model = fused()
    fully_shard(model.block)
    return moved(fully_shard(model), rank=torch.distributed.get_rank())


@pytest.fixture(scope="module")
def ranks():
    return launch(
        [under_ddp, under_fsdp], imports=["torch.distributed.fsdp"], collective_timeout=60
    )


@pytest.mark.parametrize("scenario", [under_ddp, under_fsdp])
def test_two_ranks_move_as_one_process(ranks, scenario):
    first, second = ranks.results(scenario)
    assert torch.equal(first, second)
    assert 0 < relative_error(first, moved(Classifier()).double()) < 0.03


def test_the_executor_accumulates():
    model = fused()
    executor = mixprec.Executor(model, optim.SGD(model.parameters(), 0.1), accumulation=2)
    for _ in range(3):
        executor(*batch())
    expected = moved(Classifier()).double()
    assert 0 < relative_error(flat(model) - flat(Classifier()), expected) < 0.03
