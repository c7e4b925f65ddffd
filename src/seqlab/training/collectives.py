"""Exchange small Python values between the ranks of a run, through their rendezvous store.

An NCCL collective would synchronise the GPU at each update, and a second group with gloo would need the name of a
network interface.
"""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch.distributed import PrefixStore, Store, all_gather_object

from seqlab.data.stream import get_rank_and_world_size


@dataclass
class Channel:
    store: Store
    rank: int
    world_size: int
    round_count: int = 0

    def all_gather[T](self, value: T) -> list[T]:
        self.round_count += 1
        self.store.set(f"{self.round_count}/{self.rank}", pickle.dumps(value))  # type: ignore[arg-type]
        payloads = self.store.multi_get([f"{self.round_count}/{rank}" for rank in range(self.world_size)])
        # Every rank has joined this round, so it has read the previous one.
        self.store.delete_key(f"{self.round_count - 1}/{self.rank}")
        return [pickle.loads(payload) for payload in payloads]

    def wait_until_read(self) -> None:
        """Block rank 0 until the other ranks have read the current round. Its process may host the store."""
        if self.rank > 0:
            self.store.set(f"read/{self.round_count}/{self.rank}", "")
        elif self.world_size > 1:
            self.store.wait([f"read/{self.round_count}/{rank}" for rank in range(1, self.world_size)])


_open_channels: list[Channel] = []


@contextmanager
def open_channel(store: Store, rank: int, world_size: int) -> Iterator[None]:
    """Make `all_gather` use `store` inside the context."""
    _open_channels.append(Channel(PrefixStore("messages", store), rank, world_size))
    try:
        yield
    finally:
        _open_channels.pop()


def all_gather[T](value: T, may_exit: bool = False) -> list[T]:
    """Return the `value` of each rank, in rank order. Set `may_exit` if rank 0 may exit straight after the call."""
    if not _open_channels:  # There is one process, or the user has built the Trainer.
        _, world_size = get_rank_and_world_size()
        values = [value] * world_size
        if world_size > 1:
            all_gather_object(values, value)
        return values
    channel = _open_channels[-1]
    values = channel.all_gather(value)
    if may_exit:
        channel.wait_until_read()
    return values
