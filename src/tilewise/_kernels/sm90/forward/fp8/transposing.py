"""A warpgroup that transposes each block of v in shared memory, for a call that `arranging.py` would cost too much.

A cache's lengths stay on the GPU, so a copy of it would need room for every slot that the block table can name.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from tilewise._kernels.gluon import mailbox, ptx
from tilewise._kernels.gluon.mailbox import Work
from tilewise._kernels.gluon.rings import Ring, acquire, alongside, await_empty, current, moved, publish, release
from tilewise._kernels.shared.versions import reinterpret
from tilewise._kernels.shared.walks import block_count
from tilewise._kernels.sm90.forward.fp8.arranging import in_operand_order
from tilewise._kernels.sm90.query_tiles import loaded_walk

# The keys and the columns that pass through the registers at once.
_SIDE = gl.constexpr(64)


@gluon.jit
def transpose_values(work: Work, letters: Ring, loaded: Ring, transposed: Ring, config: gl.constexpr) -> None:
    """ldmatrix transposes only 16-bit elements, so it takes v's columns in pairs."""
    SHAPE: gl.constexpr = [config.loaded_slots, config.keys, config.v_width // 2]
    slots = reinterpret(loaded.slots, gl.int16, SHAPE, gl.NVMMASharedLayout(min(config.v_width, 128), 16, 2))
    pairs = Ring(slots, loaded.full, loaded.empty, loaded.turn)
    while mailbox.await_request(letters) != mailbox.DONE:
        blocks = block_count(loaded_walk(work, mailbox.read_letter(letters, work), config))
        release(letters)
        for _ in range(blocks):
            source, target = acquire(pairs), alongside(transposed, pairs)
            await_empty(target)
            for key in gl.static_range(0, config.keys, _SIDE):
                for column in gl.static_range(0, config.v_width, _SIDE):
                    square = source.slice(key, _SIDE).slice(column // 2, _SIDE // 2, dim=1)
                    _transpose(square, current(target).slice(column, _SIDE).slice(key, _SIDE, dim=1))
            fence_async_shared()
            publish(target)
            release(pairs)
            pairs = moved(pairs, 1)
        letters = moved(letters, 1)


@gluon.constexpr_function
def _as_loaded(warps: int) -> gl.DistributedLinearLayout:
    """Of 32 pairs of columns by 64 keys."""
    registers, lanes = [[0, 1], [0, 8], [0, 16], [0, 32]], [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]]
    if warps == 2:
        return gl.DistributedLinearLayout([*registers, [16, 0]], lanes, [[8, 0]], [], [32, 64])
    return gl.DistributedLinearLayout(registers, lanes, [[8, 0], [16, 0]], [], [32, 64])


@gluon.jit
def _transpose(pairs: gl.shared_memory_descriptor, target: gl.shared_memory_descriptor) -> None:
    """Of each 16 columns, the even ones come first. In their own order, the stores would meet in the banks."""
    even, odd = ptx.split_bytes(in_operand_order(pairs.permute([1, 0]).load(_as_loaded(gl.num_warps()))))
    rows = gl.join(even, odd).reshape([_SIDE // 16, 8, _SIDE, 2]).permute([0, 3, 1, 2]).reshape([_SIDE, _SIDE])
    target.store(rows.to(target.dtype, bitcast=True))


@gluon.jit
def with_columns_in_order(out: gl.tensor) -> gl.tensor:
    """For an output that was made from these tiles."""
    ordered = out.reshape([out.shape[0], out.shape[1] // 16, 2, 8]).permute([0, 1, 3, 2]).reshape(out.shape)
    return gl.convert_layout(ordered, out.type.layout)
