"""Moves tensors between the ranks of a group."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor


class Ranks:
    """A process group as this process sees it."""

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        if not dist.is_available() or not dist.is_initialized():
            raise RuntimeError("there is no process group; call torch.distributed.init_process_group first")
        if not (group is None or isinstance(group, dist.ProcessGroup) or group is dist.GroupMember.NON_GROUP_MEMBER):
            raise TypeError(f"group is a {type(group).__name__}; it must be a ProcessGroup, or None for all ranks")
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("this process is not in group; make the call on the group's members only")
        self._through_host = dist.get_backend(group) == dist.Backend.GLOO

    def pass_on(self, tensors: Sequence[Tensor], first_tag: int = 0) -> Callable[[], list[Tensor]]:
        """Starts sending to the next rank. The function returned waits, and gives what the previous rank sent."""
        device, operations = tensors[0].device, []
        outgoing = [self._sendable(tensor) for tensor in tensors]
        incoming = [torch.empty_like(tensor) for tensor in outgoing]
        for tag, pair in enumerate(zip(outgoing, incoming, strict=True), first_tag):
            for operation, tensor, step in zip((dist.isend, dist.irecv), pair, (1, -1), strict=True):
                peer = (self.rank + step) % self.size
                operations.append(dist.P2POp(operation, tensor, group=self.group, tag=tag, group_peer=peer))
        transfers = dist.batch_isend_irecv(operations)

        def receive() -> list[Tensor]:
            for transfer in transfers:
                transfer.wait()
            # Held until now, so that no other tensor could be given their memory while they were being sent.
            operations.clear()
            return [tensor.to(device) for tensor in incoming]

        return receive

    def exchange(self, by_rank: Tensor) -> Tensor:
        """Sends by_rank[i] to rank i, and returns what each rank sent here."""
        outgoing = self._sendable(by_rank)
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=self.group)
        return incoming.to(by_rank.device)

    def gather(self, tensor: Tensor) -> list[Tensor]:
        # As bytes, since no backend takes every dtype.
        outgoing = self._sendable(tensor).flatten().view(torch.uint8)
        incoming = [torch.empty_like(outgoing) for _ in range(self.size)]
        dist.all_gather(incoming, outgoing, group=self.group)
        return [part.view(tensor.dtype).view(tensor.shape).to(tensor.device) for part in incoming]

    def _sendable(self, tensor: Tensor) -> Tensor:
        """Only memory travels, without a lazy sign or conjugation. gloo cannot send from a GPU's."""
        return (tensor.cpu() if self._through_host else tensor).contiguous().resolve_conj().resolve_neg()
