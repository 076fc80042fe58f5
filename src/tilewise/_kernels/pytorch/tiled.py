"""Online softmax over key blocks, and its backward pass. Memory grows with the lengths, not with their product."""

import torch
from torch import Tensor

from tilewise._kernels.pytorch.scores import Batch, grouped_product
from tilewise._problem import LOG2_E


def forward(batch: Batch, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """The output, (sequences, heads, queries, v_dim), and row statistics: the three planes, and the maxima."""
    q = batch.q
    out, stats = q.new_empty(*q.shape[:4], batch.v.shape[3]), q.new_empty(4, *q.shape[:4])
    for rows in batch.row_tiles():
        total = torch.zeros_like(out[..., rows, :])
        row_max = torch.full_like(total[..., :1], torch.finfo(q.dtype).min)
        row_sum = torch.zeros_like(row_max)
        if sinks is not None:
            sink = batch.by_group(sinks[None, :, None, None].to(q.dtype)) * LOG2_E
            row_max = torch.maximum(row_max, sink)
            row_sum = torch.exp2(sink - row_max)
        for keys in batch.key_blocks(rows):
            scores, _ = batch.scores(rows, keys)
            new_max = torch.maximum(row_max, scores.amax(-1, keepdim=True))
            weights = batch.counted(scores.sub_(new_max).exp2_(), rows, keys)
            correction = torch.exp2(row_max - new_max)
            row_sum = row_sum * correction + weights.sum(-1, keepdim=True)
            total = total * correction + grouped_product(batch.drop(weights, rows, keys), batch.v[:, :, keys])
            row_max = new_max
        out[..., rows, :] = total / row_sum.masked_fill(row_sum == 0, 1)
        log_sum = torch.log2(row_sum)
        rounded = row_max + log_sum
        remainder = ((row_max - rounded) + log_sum).masked_fill(row_sum == 0, 0)
        largest = (row_max / LOG2_E).masked_fill(row_sum == 0, -torch.inf)
        stats[..., rows] = torch.stack([rounded / LOG2_E, rounded, remainder, largest]).squeeze(-1)
    return out.flatten(1, 2), stats.flatten(2, 3)


def backward(
    batch: Batch, stats: Tensor, d_out: Tensor, delta: Tensor, d_bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """dq, dk and dv. The bias's gradient is added to `d_bias`, which has four dimensions and the bias's sizes."""
    d_out, delta = batch.by_group(d_out), batch.by_group(delta)[..., None]
    rounded = batch.by_group(stats[1].masked_fill(stats[1].isneginf(), torch.inf))[..., None]
    remainder = batch.by_group(stats[2])[..., None]
    dq, dk, dv = torch.zeros_like(batch.q), torch.zeros_like(batch.k), torch.zeros_like(batch.v)
    for rows in batch.row_tiles():
        queries, upstream = batch.q[..., rows, :], d_out[..., rows, :]
        for keys in batch.key_blocks(rows):
            scores, pull_back = batch.scores(rows, keys)
            weights = batch.counted(
                scores.sub_(rounded[..., rows, :]).sub_(remainder[..., rows, :]).exp2_(), rows, keys
            )
            dv[:, :, keys] += batch.drop(weights, rows, keys).flatten(2, 3).mT @ upstream.flatten(2, 3)
            d_weights = batch.drop(grouped_product(upstream, batch.v[:, :, keys].mT), rows, keys)
            d_scores = weights * (d_weights - delta[..., rows, :])
            if d_bias is not None:
                pieces = (
                    piece if size > 1 else slice(1) for piece, size in zip((rows, keys), d_bias.shape[2:], strict=True)
                )
                tile = d_bias[(..., *pieces)]
                tile += d_scores.flatten(1, 2).sum_to_size(tile.shape)
            if pull_back is not None:
                d_scores = pull_back(d_scores)
            dq[..., rows, :] += grouped_product(d_scores, batch.k[:, :, keys])
            dk[:, :, keys] += d_scores.flatten(2, 3).mT @ queries.flatten(2, 3)
    return dq.flatten(1, 2) * batch.problem.scale, dk * batch.problem.scale, dv
