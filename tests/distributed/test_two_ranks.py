"""Amax reduction, DistributedDataParallel and FSDP2. Each scenario is followed by its test."""

import contextlib
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import mixprec
from mixprec.distributed import compress_gradients, reduce_amax, reduce_amax_at_each_step
from support.ranks import launch
from support.replicas import (
    assert_identical,
    batch,
    classifier,
    final_loss,
    loss_of,
    message_of,
    own_part,
    sgd,
    state_of,
    train,
)

DELAYED = mixprec.DelayedScaling(amax_history_len=4)
SETTINGS = {
    "fp32": None,
    "bf16": ("bf16", None),
    "fp8": ("fp8", None),
    "delayed": ("fp8", DELAYED),
    "blocks": ("fp8", mixprec.BlockScaling()),
}
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


@pytest.fixture(scope="module")
def ranks():
    return launch(SCENARIOS, imports=["peft", "torch.distributed.fsdp"], collective_timeout=30)


def converted(model, setting):
    return mixprec.convert(model, *SETTINGS[setting]) if SETTINGS[setting] else model


def trained_alone(setting):
    model = converted(classifier(), setting)
    train(model, sgd(model), alone=True)
    return model


def assert_like_one_process(results, setting):
    assert_identical(*results)
    (state, loss), alone = results[0], trained_alone(setting)
    assert loss == pytest.approx(final_loss(alone), rel=0.01)
    assert loss < 0.7 * final_loss(classifier())
    assert state.keys() == alone.state_dict().keys()
    if setting == "fp32":
        torch.testing.assert_close(state, state_of(alone), rtol=0, atol=2e-6)


def collectives_so_far():
    return dist.group.WORLD._get_sequence_number_for_group()


@scenario
def lazy_branches():
    rank = dist.get_rank()
    model = mixprec.convert(nn.ModuleList(nn.Linear(4, 4) for _ in range(4)), "bf16")
    optimizer = sgd(model)
    reduce_amax_at_each_step(model, optimizer)
    counts = [collectives_so_far()]
    for step in range(3):
        with mixprec.autocast("fp8", recipe=DELAYED):
            model[rank](torch.full((1, 4), 2.0 + rank + step)).sum().backward()
            if rank == 0:
                model[2](torch.full((1, 4), 7.0 if step == 0 else 0.0)).sum().backward()
                with torch.no_grad():
                    model[3](torch.ones(1, 4))
        counts.append(collectives_so_far())
        optimizer.step()
        counts.append(collectives_so_far())
    histories = {k: v for k, v in model.state_dict().items() if "amax" in k}
    return histories, [count - counts[0] for count in counts[1:]]


def test_ranks_that_run_different_layers_agree_after_one_collective_per_step(ranks):
    first, second = ranks.results(lazy_branches)
    assert_identical(first, second)
    histories, counts = first
    assert counts == [0, 1, 1, 2, 2, 3]
    inputs = [history[0].tolist() for history in histories.values()]
    assert inputs == [[0, 4, 3, 2, 0], [0, 5, 4, 3, 0], [0, 0, 0, 7, 0]]


@scenario
def different_pasts():
    model = converted(classifier(), "delayed")
    for step in range(1 + dist.get_rank()):
        loss_of(model, *own_part(batch(step))).backward()
        mixprec.update_scales(model)
    before, counts = state_of(model), [collectives_so_far()]
    for _ in range(2):
        reduce_amax(model)
        counts.append(collectives_so_far())
    return before, state_of(model), [count - counts[0] for count in counts[1:]]


def test_different_pasts_are_merged_once(ranks):
    (first, merged, counts), (second, other, _) = ranks.results(different_pasts)
    assert_identical(merged, other, {key: first[key].maximum(second[key]) for key in first})
    assert counts == [2, 3]


@scenario
def mismatches():
    rank = dist.get_rank()
    layers = mixprec.convert(classifier(), "fp8", DELAYED, exclude=["0"] if rank else None)
    lengths = mixprec.convert(
        classifier(), "fp8", mixprec.DelayedScaling(amax_history_len=2 + rank)
    )
    messages = [message_of(reduce_amax, model) for model in (layers, lengths)]
    group, start = dist.new_group(), time.monotonic()
    if rank == 0:
        messages.append(message_of(reduce_amax, layers, group, timeout=0.3))
    dist.barrier()
    return messages, time.monotonic() - start


def test_a_mismatch_fails_with_a_message(ranks):
    results = ranks.results(mismatches)
    for messages, seconds in results:
        assert "different converted layers" in messages[0]
        assert "amax_history_len 2 on one rank and 3 on another" in messages[1]
        assert seconds < 25
    assert "did not hear from every rank" in results[0][0][2]


@scenario
def data_parallel():
    results = {}
    for setting in SETTINGS:
        model = classifier(seed=dist.get_rank())
        if setting == "fp8":
            wrapped = converted(DistributedDataParallel(model), setting)
        else:
            wrapped = DistributedDataParallel(converted(model, setting))
        optimizer = sgd(model)
        reduce_amax_at_each_step(wrapped, optimizer)
        train(wrapped, optimizer, range(25))
        if dist.get_rank() == 0:  # Validation on one rank must not wait for the other.
            final_loss(model)
            mixprec.report(model, batch(0)[0])
        train(wrapped, optimizer, range(25, 50))
        results[setting] = state_of(model), final_loss(model)
    return results


@pytest.mark.parametrize("setting", SETTINGS)
def test_data_parallel_matches_one_process(ranks, setting):
    assert_like_one_process([result[setting] for result in ranks.results(data_parallel)], setting)


ORDERS = ("before", "after", "inner")
MASTER_CASES = [
    (order, dtype, views) for order in ORDERS for dtype in ("bf16", "fp16") for views in (0, 1)
]


def train_masters(model, optimizer, dtype, alone=False):
    scaler = mixprec.GradScaler(init_scale=256.0, enabled=dtype == "fp16")
    for step in range(12):
        optimizer.zero_grad()
        for last in (False, True):
            data = batch(2 * step + last)
            with contextlib.nullcontext() if last or alone else model.no_sync():
                with mixprec.autocast(dtype):
                    loss = loss_of(model, *(data if alone else own_part(data))) / 2
                scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


@scenario
def masters():
    results = {}
    for order, dtype, views in MASTER_CASES:
        model = classifier(seed=dist.get_rank())
        optimizer = sgd(model)
        if order == "before":
            mixprec.master_weights(model, optimizer, dtype)
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=bool(views))
        if order == "after":
            compress_gradients(wrapped, "bf16")
        if order != "before":
            mixprec.master_weights(wrapped if order == "after" else model, optimizer, dtype)
        start = state_of(model)
        train_masters(wrapped, optimizer, dtype)
        results[order, dtype, views] = start, state_of(model)
    return results


@pytest.mark.parametrize(("order", "dtype", "views"), MASTER_CASES)
def test_masters_start_from_rank_zero_and_stay_identical(ranks, order, dtype, views):
    first, second = (result[order, dtype, views] for result in ranks.results(masters))
    assert_identical(first, second)
    model = classifier()
    assert_identical(first[0], state_of(model))
    train_masters(*mixprec.master_weights(model, sgd(model), dtype), dtype, alone=True)
    torch.testing.assert_close(first[1], state_of(model), rtol=0, atol=2e-3)


@scenario
def static_graph():
    wrapped = DistributedDataParallel(classifier(dist.get_rank()), static_graph=True)
    optimizer = sgd(wrapped)
    train(wrapped, optimizer, range(2))
    mixprec.master_weights(wrapped, optimizer)
    with mixprec.autocast("bf16"):
        train(wrapped, optimizer, range(3))
    return state_of(wrapped)


def test_masters_can_start_in_the_middle_of_a_run(ranks):
    assert_identical(*ranks.results(static_graph))


@scenario
def fp32_gradients():
    model = classifier()
    mixprec.master_weights(model, sgd(model), fp32_gradients=True)
    wrapped = DistributedDataParallel(classifier())
    late = message_of(mixprec.master_weights, wrapped, sgd(wrapped), fp32_gradients=True)
    return message_of(DistributedDataParallel, model), late, wrapped.module[0].weight.dtype


def test_fp32_gradients_are_refused(ranks):
    for *messages, dtype in ranks.results(fp32_gradients):
        assert all("fp32_gradients does not work" in message for message in messages)
        assert dtype == torch.float32


def with_adapters(precision):
    import peft

    config = peft.LoraConfig(r=4, target_modules=["0", "3"])
    return peft.get_peft_model(mixprec.quantize(classifier(), precision), config)


@scenario
def adapters():
    results = {}
    for precision in ("int8", "fp8"):
        model = with_adapters(precision)
        train(DistributedDataParallel(model), sgd(model), range(20))
        results[precision] = state_of(model), final_loss(model)
    return results


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_lora_on_a_quantized_base(ranks, precision):
    first, second = (result[precision] for result in ranks.results(adapters))
    assert_identical(first, second)
    model = with_adapters(precision)
    untrained = final_loss(model)
    train(model, sgd(model), range(20), alone=True)
    assert first[1] == pytest.approx(final_loss(model), rel=0.01)
    assert first[1] < 0.95 * untrained


def shard(model, policy=False, parts=(0,)):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    dtypes = (torch.bfloat16, torch.float32) if policy else ()
    for module in (*(model[index] for index in parts), model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(*dtypes))
    return model


SHARDED_CASES = [("fp32", False, False)] + [
    (setting, policy, late)
    for setting in ("bf16", "delayed")
    for policy in (False, True)
    for late in (False, True)
]


@scenario
def sharded():
    results = {}
    for setting, policy, late in SHARDED_CASES:
        if late:
            model = converted(shard(classifier(), policy), setting)
        else:
            model = shard(converted(classifier(), setting), policy)
        optimizer = sgd(model)
        reduce_amax_at_each_step(model, optimizer)
        train(model, optimizer)
        results[setting, policy, late] = state_of(model), final_loss(model)
    return results


@pytest.mark.parametrize(("setting", "policy", "late"), SHARDED_CASES)
def test_fully_shard_matches_one_process(ranks, setting, policy, late):
    results = [result[setting, policy, late] for result in ranks.results(sharded)]
    assert_like_one_process(results, setting)
    if setting == "delayed":
        assert all(results[0][0][f"{i}.amax_history_v1"][:, 1:].all() for i in (0, 3))


def tied_model():
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    model = nn.Sequential(nn.Embedding(11, 16), block, nn.Linear(16, 11, bias=False))
    model[2].weight = model[0].weight
    return model


def train_tied(model, optimizer, alone=False):
    tokens = torch.arange(24).view(4, 6) % 11
    (tokens,) = [tokens] if alone else own_part([tokens])
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens).mT, tokens.roll(1, 1)).backward()
        optimizer.step()


@scenario
def sharded_and_tied():
    model = converted(shard(tied_model(), parts=[1]), "bf16")
    train_tied(model, sgd(model))
    return state_of(model), model[0].weight is model[2].weight


def test_fully_shard_keeps_weights_tied(ranks):
    alone = converted(tied_model(), "bf16")
    train_tied(alone, sgd(alone), alone=True)
    for state, tied in ranks.results(sharded_and_tied):
        assert tied
        torch.testing.assert_close(state, state_of(alone), rtol=0, atol=2e-3)


@scenario
def state_dicts():
    from torch.distributed.checkpoint import state_dict as api

    results = []
    for wrap, full in ((shard, False), (shard, True), (DistributedDataParallel, False)):
        model, fresh = (wrap(converted(classifier(seed), "delayed")) for seed in (0, 1))
        optimizer = sgd(model)
        reduce_amax_at_each_step(model, optimizer)
        train(model, optimizer, range(2))
        options = api.StateDictOptions(full_state_dict=full)
        saved = api.get_model_state_dict(model, options=options)
        api.set_model_state_dict(getattr(fresh, "module", fresh), saved, options=options)
        results.append((state_of(model), state_of(fresh)))
    return results


def test_torchs_distributed_state_dicts_carry_the_histories(ranks):
    for saved, loaded in ranks.results(state_dicts)[1]:
        assert saved["0.amax_history_v1"].any()
        assert_identical(saved, loaded)


@scenario
def sharded_tools():
    model = shard(converted(classifier(), "delayed"))
    optimizer, inputs = sgd(model), batch(0)[0]
    parameters, before = list(model.parameters()), state_of(model)
    report = mixprec.report(model, inputs)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert_identical(before, state_of(model))
    assert report.first_non_finite is None
    assert "gather" not in str(report.ops)
    loss_of(model, *batch(0)).backward()
    final_loss(model)  # It leaves the root's parameters gathered.
    optimizer.step()
    model.reshard()
    assert state_of(model)["3.amax_history_v1"][:, 1].all()
    mixprec.revert(model)
    assert not any(isinstance(module, mixprec.nn.Linear) for module in model.modules())
    stock = classifier()
    stock.load_state_dict(state_of(model))
    assert final_loss(model) == final_loss(stock)
    return [(row.name, row.precision, row.error) for row in report]


def test_report_and_revert_of_a_sharded_model(ranks):
    for rows in ranks.results(sharded_tools):
        assert [row[:2] for row in rows] == [("0", "fp8"), ("3", "fp8")]
        assert all(0.01 < error < 0.1 for *_, error in rows)


@scenario
def sharded_refusals():
    model = shard(classifier())
    early = message_of(mixprec.master_weights, model, sgd(model))
    with pytest.warns(UserWarning, match="fully_shard holds its weight"):
        mixprec.quantize(model, "int8")
    model = classifier()
    _, optimizer = mixprec.master_weights(model, sgd(model), exclude="3")
    shard(model[0], parts=())
    with mixprec.autocast("bf16"):
        late = message_of(train, model, optimizer)
        model, restored = classifier(), classifier()
        for each in (model, restored):
            mixprec.master_weights(each, sgd(each))
        shard(model[0], parts=())
        before = state_of(model)
        with_new_optimizer = message_of(train, model, sgd(model))
    assert_identical(before, state_of(model))
    shard(restored.float())
    train(restored, sgd(restored), range(1))
    return early, late, with_new_optimizer


def test_fully_shard_refuses_master_weights_and_quantize(ranks):
    for messages in ranks.results(sharded_refusals):
        assert all("MixedPrecisionPolicy" in message for message in messages)


def test_bad_arguments():
    model = classifier()
    assert "init_process_group" in message_of(reduce_amax, model)
    assert "timeout must be" in message_of(reduce_amax, model, timeout=0)
    assert "model must be" in message_of(reduce_amax, None)
    assert "must be a DistributedDataParallel" in message_of(compress_gradients, model)
    with mock.patch.object(dist, "is_available", return_value=False):
        assert "no torch.distributed" in message_of(reduce_amax, model)
