"""A tree of drafts. A draft whose parent is no earlier draft is a root."""

import torch
from torch import Tensor


def levels_of(parents: Tensor) -> Tensor:
    """(sequences, drafts, drafts). Row i has the depth of i and of each of its ancestors, and -1 for other drafts."""
    sequences, drafts = parents.shape
    levels = parents.new_full((sequences, drafts, drafts), -1)
    every = torch.arange(sequences, device=parents.device)
    for draft in range(drafts):
        parent = parents[:, draft].long()
        # A root copies its own row, which is still blank.
        inherited = levels[every, parent.where((parent >= 0) & (parent < draft), draft)]
        levels[:, draft] = inherited
        levels[:, draft, draft] = inherited.amax(1) + 1
    return levels
