"""Makes stray reads and writes show: guard bands round tensors, and NaN in the allocator's free memory."""

import torch

# Bytes of all ones are NaN in every float dtype, and -1 as an index.
_POISON = 0xFF
_GUARD_BYTES = 1 << 16
_MOST_CACHED_BYTES = 2 << 30
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor):
    return tensor.detach().view(_INTEGER_OF_SIZE[tensor.element_size()])


def poisoned(shape, dtype, device):
    raw = torch.full((torch.Size(shape).numel() * dtype.itemsize,), _POISON, dtype=torch.uint8, device=device)
    return raw.view(dtype).view(shape) if raw.numel() else torch.empty(shape, dtype=dtype, device=device)


def assert_same_bits(found, wanted, what="the result"):
    """Takes two tensors, or two dicts of them."""
    if isinstance(wanted, dict):
        for name in wanted:
            assert_same_bits(found[name], wanted[name], name)
        return
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), f"{what} is {found.dtype}, {found.shape}"
    differing = (bits(found) != bits(wanted)).nonzero()
    assert len(differing) == 0, f"{what} differs in {len(differing)} elements, first at {differing[0].tolist()}"


def dirty_allocator(*tensors):
    """Frees NaN-filled blocks of the sizes that a call on these tensors asks for: results, sums and statistics."""
    sizes = [size for x in tensors for size in (x.nbytes, 4 * x.numel(), *(n * x.shape[:-1].numel() for n in (4, 12)))]
    blocks = [poisoned((size,), torch.uint8, tensors[0].device) for size in sizes]
    blocks.clear()


def trim_allocator():
    """Parallel workers share a GPU, and none can use what another's allocator has kept."""
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > _MOST_CACHED_BYTES:
        torch.cuda.empty_cache()


class GuardBands:
    """Copies tensors into the middle of NaN-filled buffers, and later checks that no buffer changed."""

    def __init__(self):
        self._placed = []

    def place(self, values, *, order=None, padding=None, misalign=0):
        """`order` lists the axes from outermost to innermost, and `padding` gives each axis spare elements."""
        strides, extent = [0] * values.ndim, 1
        for axis in reversed(order or range(values.ndim)):
            strides[axis] = extent
            extent *= max(values.shape[axis], 1) + (padding[axis] if padding else 0)
        guard = _GUARD_BYTES // values.element_size()
        buffer = poisoned((extent + 2 * guard,), values.dtype, values.device)
        if values.dtype == torch.bool:
            buffer.fill_(True)
        view = buffer.as_strided(values.shape, strides, guard + misalign)
        bits(view).copy_(bits(values))
        self._placed.append((view, buffer, bits(buffer).clone()))
        return view

    def assert_intact(self, *written):
        """Only the elements of the `written` tensors may have changed."""
        for index, (view, buffer, before) in enumerate(self._placed):
            if any(view is tensor for tensor in written):
                before.as_strided(view.shape, view.stride(), view.storage_offset()).copy_(bits(view))
            assert_same_bits(bits(buffer), before, f"the buffer of guarded tensor {index}, {tuple(view.shape)},")
