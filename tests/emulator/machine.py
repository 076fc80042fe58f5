"""One program of a Hopper GPU: its partitions, barriers, shared memory, TMA and tensor cores.

Partitions take turns in a seeded random order, and may switch at every barrier. Whatever runs in the background on the
real machine lasts as long here as the kernel allows it to, and its operands may not change meanwhile.
"""

import threading
from types import SimpleNamespace

import numpy as np

from tests.emulator import narrow
from tests.emulator.values import KERNEL_TYPES, NUMPY_TYPES, Pointer, Value, raw

_SWIZZLE_BYTES = 128


class Shared:
    """Shared memory, as the positions in one allocation that a view's elements have."""

    layout, type = "swizzled", None

    def __init__(self, storage, positions, barriers):
        self.storage, self.positions, self._barriers = storage, positions, barriers

    @classmethod
    def allocate(cls, dtype, shape, layout):
        storage = narrow.converted(np.full(np.prod(shape), np.nan if dtype.is_floating() else -99), NUMPY_TYPES[dtype])
        return cls(storage, None, {}).reinterpret(dtype, shape, layout)

    def reinterpret(self, dtype, shape, layout):
        """A swizzled tile lies in memory as strips of columns, one after another."""
        storage = self.storage.view(NUMPY_TYPES[dtype])
        positions, strip = np.arange(len(storage)), _SWIZZLE_BYTES // storage.itemsize
        if layout == "swizzled" and shape[-1] > strip:
            positions = positions.reshape(-1, shape[-1] // strip, shape[-2], strip).swapaxes(1, 2)
        return Shared(storage, positions.reshape(shape), self._barriers)

    def _view(self, positions):
        return Shared(self.storage, positions, self._barriers)

    @property
    def shape(self):
        return self.positions.shape

    @property
    def dtype(self):
        return KERNEL_TYPES[self.storage.dtype]

    @property
    def barrier(self):
        return self._barriers.setdefault(self.positions.item(), Barrier())

    def index(self, index):
        assert 0 <= int(index) < self.shape[0], "an index left its shared buffer"
        return self._view(self.positions[int(index)])

    def slice(self, start, length, dim=0):
        return self._view(self.positions.take(range(start, start + length), dim))

    def reshape(self, shape):
        return self._view(self.positions.reshape(shape))

    def permute(self, order):
        return self._view(self.positions.transpose(order))

    def load(self, layout=None):
        return Value(self.storage[self.positions])

    def store(self, value):
        assert raw(value).dtype == self.storage.dtype
        self.storage[self.positions] = raw(value)


class Barrier:
    def start(self, count):
        self.count, self.missing, self.bytes, self.parity = count, count, 0, 0

    def update(self, arrivals, added_bytes):
        self.missing, self.bytes = self.missing - arrivals, self.bytes + added_bytes
        assert self.missing >= 0 and self.bytes >= 0, "a barrier got more than it expects"
        if self.missing == 0 and self.bytes == 0:
            self.missing, self.parity = self.count, self.parity ^ 1


class TensorMap:
    layout = "swizzled"

    def __init__(self, descriptor, keep_narrow=False):
        geometry, self.pointer = descriptor.geometry, Pointer.to_tensor(descriptor.base, keep_narrow)
        self.shape, self.strides, self.block_shape = geometry.shape, geometry.strides, geometry.block_shape
        self.dtype = self.pointer.dtype.element_ty
        self.block_type = SimpleNamespace(nbytes=int(np.prod(self.block_shape)) * self.pointer.elements.itemsize)

    def box(self, corner):
        """The box's addresses, and which of them lie inside the descriptor's shape."""
        pointer, inside = self.pointer, True
        axes = np.ix_(*(np.arange(size) + int(start) for start, size in zip(corner, self.block_shape, strict=True)))
        for axis, size, stride in zip(axes, self.shape, self.strides, strict=True):
            pointer, inside = pointer + axis * stride, inside & (axis >= 0) & (axis < size)
        return pointer, inside


class Reading:
    """An operation in flight. It ends only when it is waited for."""

    def __init__(self, operands, action):
        self.operands, self.action = operands, action
        self.at_start = self._contents()

    def _contents(self):
        return [raw(x.load() if isinstance(x, Shared) else x) for x in self.operands]

    def finish(self):
        for before, after in zip(self.at_start, self._contents(), strict=True):
            assert before.tobytes() == after.tobytes(), "shared memory changed while it was being read"
        self.result = self.action(*self.at_start)


def _land(copies):
    while copies:
        target, contents = copies.pop(0)
        target.store(contents)


class Partition:
    def __init__(self, weight):
        self.weight, self.turn, self.can_run = weight, threading.Semaphore(0), lambda: True
        self.products, self.stores = [], []
        self.copy_groups = [[]]


class Program:
    def __init__(self, index, count, generator):
        self.index, self.count, self._generator = index, count, generator
        self._alive, self._failure, self._ended = [], None, threading.Semaphore(0)
        self.running, self._signals = None, set()

    def specialize(self, functions_and_arguments):
        # Uneven weights let one partition run as far ahead as the barriers allow.
        self._alive = [Partition(20 ** self._generator.random()) for _ in functions_and_arguments]
        for partition, (function, arguments) in zip(self._alive, functions_and_arguments, strict=True):
            threading.Thread(target=self._run, args=(partition, function, arguments), daemon=True).start()
        self._pass_turn()
        self._ended.acquire()
        if self._failure is not None:
            raise self._failure
        assert not self._signals, "a named barrier was left half full"

    def _run(self, partition, function, arguments):
        partition.turn.acquire()
        try:
            with np.errstate(all="ignore"):
                function(*arguments)
            in_flight = partition.products or partition.stores or any(partition.copy_groups)
            assert not in_flight, "a partition ended with work in flight"
            self._alive.remove(partition)
            self._pass_turn()
        except BaseException as error:
            self._failure = error
            self._ended.release()

    def _pass_turn(self):
        if not self._alive:
            self._ended.release()
            return
        ready = [partition for partition in self._alive if partition.can_run()]
        assert ready, "deadlock: every partition waits for a barrier"
        (self.running,) = self._generator.choices(ready, [partition.weight for partition in ready])
        self.running.turn.release()

    def pause(self, until=lambda: True):
        partition = self.running
        partition.can_run = until
        self._pass_turn()
        partition.turn.acquire()

    def wait(self, cell, parity):
        self.pause(lambda: cell.barrier.parity != int(parity))

    def arrive(self, cell, expected_bytes=0):
        cell.barrier.update(1, expected_bytes)
        self.pause()

    def signal(self, channel):
        assert channel not in self._signals, "a named barrier was signalled twice"
        self._signals.add(channel)
        self.pause()

    def await_signal(self, channel):
        self.pause(lambda: channel in self._signals)
        self._signals.remove(channel)

    def load(self, tensor_map, corner, cell, target):
        pointer, inside = tensor_map.box(corner)
        target.store(pointer.load(inside))
        cell.barrier.update(0, -tensor_map.block_type.nbytes)

    def copy(self, target, pointer, mask=True):
        """Until it lands, its target holds rubbish."""
        target.storage[target.positions] = np.nan
        self.running.copy_groups[-1].append((target, pointer.load(mask)))

    def commit_copies(self):
        self.running.copy_groups.append([])

    def await_copies(self, pending):
        self.pause()
        while len(self.running.copy_groups) > pending + 1:
            _land(self.running.copy_groups.pop(0))

    def arrive_after_copies(self, cell):
        """It leaves the barrier's count as it was, and holds its phase back until the copies have landed."""
        self.pause()
        for group in self.running.copy_groups:
            _land(group)

    def store(self, tensor_map, corner, source, add=False):
        assert min(map(int, corner)) >= 0, "TMA faults on a store at a negative coordinate"
        pointer, inside = tensor_map.box(corner)
        self.running.stores.append(
            Reading([source], lambda tile: pointer.store(pointer.load(inside) + tile if add else tile, inside))
        )

    def await_stores(self, pending=0):
        while len(self.running.stores) > pending:
            self.running.stores.pop(0).finish()

    def multiply(self, a, b, accumulator, use_acc=True, is_async=False):
        assert is_async

        def accumulate(a, b):
            start = accumulator.result if isinstance(accumulator, Reading) else accumulator
            return Value(narrow.product_plus(a, b, raw(start) if use_acc else 0))

        product = Reading([a, b], accumulate)
        self.running.products.append(product)
        return product

    def await_products(self, pending, deps):
        self.pause()
        while len(self.running.products) > pending:
            self.running.products.pop(0).finish()
        assert not any(x is product for x in deps for product in self.running.products), "a product is still in flight"
        results = tuple(x.result if isinstance(x, Reading) else x for x in deps)
        return results[0] if len(results) == 1 else results
