"""The highest scores of each row, for search."""

import torch
from torch import Tensor

_BLOCK_SIZE = 32


def topk(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return `x.topk(k)`, which is slow on a CPU. The k highest of a row lie in the k blocks with the highest maxima."""
    row_count, column_count = x.shape
    if not x.is_cpu or column_count < 4 * k * _BLOCK_SIZE:
        return x.topk(k)
    best_blocks = x.unfold(1, _BLOCK_SIZE, _BLOCK_SIZE).amax(dim=2).topk(k).indices  # (rows, k)
    block_columns = (_BLOCK_SIZE * best_blocks[:, :, None] + torch.arange(_BLOCK_SIZE)).flatten(1)
    trailing_columns = torch.arange(column_count - column_count % _BLOCK_SIZE, column_count).expand(row_count, -1)
    candidate_columns = torch.cat([block_columns, trailing_columns], dim=1)
    values, indices = x.gather(1, candidate_columns).topk(k)
    return values, candidate_columns.gather(1, indices)
