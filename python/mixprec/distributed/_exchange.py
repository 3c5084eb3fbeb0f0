"""Averaging over ranks with compressed messages.

Each rank owns one shard. It receives that shard from the others, adds in fp32, and sends the mean
back. So as many values travel as in a ring all-reduce, and none is rounded more than twice.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from mixprec.distributed._codecs import ALIGNMENT, Codec
from mixprec.distributed._groups import Group


def new_shards(count: int, ranks: int) -> Tensor:
    """An fp32 row for each rank, with room for ``count`` values and zeros after them."""
    length = max(1, -(-count // (ranks * ALIGNMENT))) * ALIGNMENT
    shards = torch.empty(ranks, length, dtype=torch.float32, device="cpu")
    shards.view(-1)[count:] = 0
    return shards


def average(
    shards: Tensor, result: Tensor, codec: Codec, group: Group, keep_errors: bool
) -> Future[Tensor]:
    """Write the ranks' mean of ``shards`` to ``result``, with the same bits on every rank.

    With ``keep_errors``, the mean of what is left in ``shards`` is what ``result`` lacks.
    """
    (ranks, length), rank = shards.shape, dist.get_rank(group)
    own, decoded = shards[rank], shards.new_empty(length)

    def encode(values: Tensor, message: Tensor) -> None:
        codec.encode(values, message)
        if keep_errors:
            codec.decode(message, decoded)
            values.sub_(decoded)

    outgoing = shards.new_empty(ranks - 1, codec.size(length), dtype=torch.uint8)
    incoming = torch.empty_like(outgoing)
    for shard, message in zip((*shards[:rank], *shards[rank + 1 :]), outgoing, strict=True):
        encode(shard, message)
    rows = [int(other != rank) for other in range(ranks)]
    # This one blocks. If a callback started the all-gather, the buckets' collectives could come in
    # a different order on each rank.
    dist.all_to_all_single(incoming, outgoing, rows, rows, group)

    own.div_(ranks)
    for message in incoming:
        codec.decode(message, decoded)
        own.add_(decoded, alpha=1 / ranks)
    encode(own, outgoing[0])
    if keep_errors:
        own.mul_(ranks)  # Only this rank knows the mean's error, so it carries all of it.
    means = list(outgoing.new_empty(ranks, outgoing.shape[1]))

    def finish(gathered: Future[list[Tensor]]) -> Tensor:
        gathered.wait()  # It raises if a rank was lost.
        for message, part in zip(means, result.split(length), strict=False):
            if len(part) == length and part.dtype == torch.float32:
                codec.decode(message, part)
            else:
                codec.decode(message, decoded)
                part.copy_(decoded[: len(part)])
        return result

    return dist.all_gather(means, outgoing[0], group, async_op=True).get_future().then(finish)
