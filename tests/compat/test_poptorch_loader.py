"""PopTorch's loader drops only what ``drop_last`` says."""

import pickle

import pytest
import torch
from torch.utils import data

from mixprec.compat.poptorch import DataLoader, DataLoaderMode, Options

REBATCHED = DataLoaderMode.AsyncRebatched


def calls_of(values, size, drop_last):
    calls = [values[start : start + size] for start in range(0, len(values), size)]
    return [call for call in calls if len(call) == size or not drop_last]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("collate_fn", [None, torch.tensor])
@pytest.mark.parametrize("count", [1, 4, 5, 11])
def test_a_batch_samplers_last_micro_batches(count, collate_fn, drop_last):
    loader = DataLoader(
        Options().deviceIterations(count),
        range(20),
        drop_last=drop_last,
        batch_sampler=data.BatchSampler(range(20), 2, False),
        collate_fn=collate_fn,
    )
    expected = calls_of(list(range(20)), 2 * count, drop_last)
    assert [batch.tolist() for batch in loader] == expected
    assert (len(loader), len(loader.dataset)) == (len(expected), 20)


@pytest.mark.parametrize(
    ("collate_fn", "expected"),
    [
        (lambda xs: torch.tensor([*xs, 0, 0][:3]), [1, 0, 0, 2, 3, 0]),
        (
            lambda xs: torch.nn.utils.rnn.pad_sequence([torch.ones(x) for x in xs], True),
            [[1, 0, 0], [1, 1, 0], [1, 1, 1]],
        ),
    ],
)
def test_micro_batches_are_collated_apart_if_they_can_then_be_joined(collate_fn, expected):
    options, sampler = Options().replicationFactor(2), [[1], [2, 3]]
    [batch] = DataLoader(options, range(4), batch_sampler=sampler, collate_fn=collate_fn)
    assert batch.tolist() == expected


class Stream(data.IterableDataset):
    def __len__(self):
        return 13

    def __iter__(self):
        worker = data.get_worker_info()
        for value in range(worker.id, 13, worker.num_workers):
            yield {"value": value, "more": (torch.full([2], value), str(value))}


@pytest.mark.parametrize(("drop_last", "worker_size"), [(True, None), (False, None), (True, 1)])
def test_rebatching_pools_the_workers_leftovers(drop_last, worker_size):
    options = {"drop_last": drop_last, "rebatched_worker_size": worker_size, "mode": REBATCHED}
    loader = DataLoader(Options().deviceIterations(2), Stream(), 2, num_workers=2, **options)
    order = [0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 9, 11]
    expected = calls_of(order, 4, drop_last)
    assert len(loader) == len(expected)
    for _ in range(2):
        for batch, values in zip(loader, expected, strict=True):
            pairs, names = batch["more"]
            assert batch["value"].tolist() == pairs[:, 1].tolist() == values
            assert list(names) == list(map(str, values))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("worker_size", [None, 1, 3, 4])
def test_rebatching_keeps_the_order_of_a_sampler(worker_size, drop_last):
    options = {"drop_last": drop_last, "rebatched_worker_size": worker_size, "mode": REBATCHED}
    loader = DataLoader(Options(), range(20), 4, sampler=range(10, 0, -1), **options)
    expected = calls_of(list(range(10, 0, -1)), 4, drop_last)
    assert [batch.tolist() for batch in loader] == expected and len(loader) == len(expected)


def padded(samples):
    return torch.nn.utils.rnn.pad_sequence([torch.ones(x["value"]) for x in samples], True)


@pytest.mark.parametrize(
    "options", [{"rebatched_worker_size": 2}, {"async_options": {"rebatched_size": 4}}]
)
def test_a_rebatched_batch_is_collated_as_one(options):
    loader = DataLoader(
        Options(), Stream(), 4, num_workers=2, mode=REBATCHED, collate_fn=padded, **options
    )
    assert [batch.sum(1).tolist() for batch in loader][-1] == [8, 10, 12, 9]


class Scaled(data.Dataset):
    factor = 1

    def __getitem__(self, index):
        return self.factor * index


def test_the_dataset_stays_in_reach_beside_a_batch_sampler():
    options, dataset = Options().deviceIterations(2), Scaled()
    loader = DataLoader(options, dataset, batch_sampler=[[1], [2]], collate_fn=torch.tensor)
    loader.dataset.factor += 9
    assert (dataset.factor, loader.dataset[3]) == (10, 30)
    assert [batch.tolist() for batch in pickle.loads(pickle.dumps(loader))] == [[10, 20]]
