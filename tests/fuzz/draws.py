"""Draws what may change without a new kernel: lengths, heads, strides, values and the numbers in options."""

import torch

from tests.support.memory import GuardBands

_TILE_EDGES = (16, 32, 64, 128, 192, 256)


class Draws:
    """The random choices of one case. Every tensor that it places lies between guard bands."""

    def __init__(self, random, family, backend):
        self.random, self.family, self.backend, self.bands = random, family, backend, GuardBands()
        # Either many short sequences or a few long ones, since float64 attention stores all its scores.
        many = self.chance(0.5)
        on_gpu = backend.device.type == "cuda"
        self.longest = (300 if many else 1400) if on_gpu else (40 if many else 150) if backend.simulated else 280
        # Each of these costs a program for each query, or has wide rows.
        self.longest //= 4 if "indices" in family or max(family.dims) > 512 else 1
        self.sequences = random.randint(1, (7 if many else 2) if on_gpu else 1 + many + (not backend.simulated))
        self.kv_heads = random.randint(1, (5 if many else 2) if on_gpu else 1 + (not backend.simulated))
        self.heads = self.kv_heads * random.choice([1, 1, 2, 3, 4] if not backend.simulated else [1, 1, 2, 3])

    def chance(self, probability):
        return self.random.random() < probability

    def length(self, least=0, most=None):
        """Often tiny, and often within one of a tile's edge."""
        most, kind = most or self.longest, self.random.random()
        if kind < 0.15:
            length = self.random.choice([0, 1, 1, 2, 3, 5])
        elif kind < 0.5:
            edge = self.random.choice(_TILE_EDGES)
            length = edge * self.random.randint(1, max(most // edge, 1)) + self.random.randint(-1, 1)
        else:
            length = self.random.randint(1, most)
        return max(length if length <= most else self.random.randint(1, most), least)

    def queries(self):
        if "few" in self.family:
            return self.random.randint(1, 16 * self.kv_heads // self.heads)
        if self.backend.device.type != "cuda" or self.family.backend == "hopper":
            return self.length()
        # Fewer would cost more kernels: one that decodes, or those for a mask that is the same for every query.
        return self.length(17 if "gradient" not in self.family else 2 if "mask" in self.family else 0)

    def keys(self):
        return self.length(most=self.longest * (self.backend.size(2, 6) if "few" in self.family else 1))

    def normal(self, *shape, dtype=None):
        return self.backend.normal(*shape, dtype=dtype or self.family.dtype)

    def qkv(self, queries, keys, batch):
        """Weights from nearly even to sharp, and values whose mean need not be zero."""
        qk_dim, v_dim = self.family.dims
        q = self.normal(batch, self.heads, queries, qk_dim) * self.random.choice([1, 1, 0.125, 4])
        k, v = (self.normal(batch, self.kv_heads, keys, dim) for dim in (qk_dim, v_dim))
        if keys and self.chance(0.2):
            k[:, :, self.random.randrange(keys)] *= 8
        return q, k, v + self.random.choice([0, 0, 2])

    def place(self, values, unaligned=None):
        """A copy with its axes in any order, and gaps along each."""
        axes, size = list(range(values.ndim)), values.element_size()
        padding = [self.random.choice([0, 0, 1, 3]) for _ in axes]
        if "unaligned" in self.family if unaligned is None else unaligned:
            order, misalign = self.random.sample(axes, len(axes)), self.random.choice([1, 3])
        else:
            order, misalign = [*self.random.sample(axes[:-1], len(axes) - 1), axes[-1]], 16 // size * padding[0]
            padding[-1] = 16 // size * padding[-1] + -max(values.shape[-1], 1) % (16 // size)
        return self.bands.place(values, order=order, padding=padding, misalign=misalign)

    def indices(self, values):
        return self.bands.place(self.backend.indices(values), misalign=self.random.randrange(4))

    def chosen(self, *shape, keys):
        """With repeats, and with entries on both sides of the keys."""
        count = self.random.choice([0, 1, 5, self.length(), self.length()])
        values = torch.randint(-2, keys + 3, (*shape, count), dtype=torch.int32, device=self.backend.device)
        values[values == -2], values[values == keys + 2] = -(2**31), 2**31 - 1
        return self.place(values, unaligned=True)

    def parents(self, drafts):
        """Chains, bushes and forests, and now and then a parent that is none."""
        reach = self.random.choice([1, 3, drafts + 1])
        rows = [
            [
                self.random.choice([draft - self.random.randint(1, reach)] * 9 + [draft, 2**31 - 1])
                for draft in range(drafts)
            ]
            for _ in range(self.random.choice([self.sequences, self.sequences, 1]))
        ]
        return self.place(self.backend.indices(rows), unaligned=True)

    def broadcast_shape(self, *shape):
        return [self.random.choice([size, size, 1]) for size in shape]

    def uniform(self, shape, low, high):
        return self.place(torch.empty(shape, device=self.backend.device).uniform_(low, high), unaligned=True)

    def score_options(self):
        choice, options = self.random.choice, {"causal": self.chance(0.5)}
        if self.chance(0.3):
            options["scale"] = choice([0.0, -1.0, 0.3, 2.0]) * self.family.dims[0] ** -0.5
        if "window" in self.family:
            # The Hopper kernels are compiled for whether there is a left side.
            left = None if self.family.backend != "hopper" and self.chance(0.4) else self.length()
            options["window"] = (left, choice([None, 0, self.length()]))
        if "chunk" in self.family:
            options["chunk"] = self.length(1)
        if "softcap" in self.family:
            options["softcap"] = choice([0.5, 5.0, 50.0])
        if "alibi" in self.family:
            shape = choice([(self.heads,), (self.sequences, self.heads)])
            options["alibi_slopes"] = self.uniform(shape, 0, choice([0.01, 0.5]))
        if "sinks" in self.family:
            options["sinks"] = self.uniform((self.heads,), -4, 8)
        if "dropout" in self.family:
            options["dropout_p"] = choice([0.05, 0.3, 0.8])
        if "deterministic" in self.family:
            options["deterministic"] = True
        return options

    def pair_shape(self, queries, keys):
        rows = 1 if "by-key" in self.family else queries
        return (*self.broadcast_shape(self.sequences, self.heads), rows, keys)

    def mask(self, queries, keys):
        """Scattered holes, and often a whole run of hidden keys, which a kernel may skip."""
        mask = torch.rand(self.pair_shape(queries, keys), device=self.backend.device) < self.random.choice(
            [0.1, 0.9, 1]
        )
        cut = self.random.randint(0, keys)
        mask[: self.random.randint(0, len(mask)), ..., self.random.choice([slice(cut), slice(cut, None)])] = False
        return self.place(mask)

    def bias(self, queries, keys):
        bias = self.normal(*self.pair_shape(queries, keys))
        if self.chance(0.3):
            bias[..., : self.random.randint(0, keys)] = -torch.inf
        return self.place(bias)
