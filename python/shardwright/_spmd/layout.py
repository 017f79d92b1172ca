"""Meshes and layouts: which elements of a tensor each rank has. See docs/concepts.md."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Shape = tuple[int, ...]
Axes = tuple[int, ...]  # Of the mesh, ascending.
Coordinates = tuple[int, ...]  # Of one rank.

_PLACEMENT = re.compile(r"([IRP])|S\((\d+)(?:,outer=(\d+))?(?:,inner=(\d+))?(?:,order=(\d+))?\)")


@dataclass(frozen=True)
class Mesh:
    names: tuple[str, ...]
    sizes: tuple[int, ...]

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> "Mesh":
        axes = fields["axes"]
        return Mesh(tuple(a["name"] for a in axes), tuple(int(a["size"]) for a in axes))

    @staticmethod
    def line(ranks: int) -> "Mesh":
        """On which a plan with groups of devices is fed."""
        return Mesh(("ranks",), (ranks,))

    @property
    def devices(self) -> int:
        return math.prod(self.sizes)

    def coordinates(self, rank: int) -> Coordinates:
        return tuple(
            rank // math.prod(self.sizes[axis + 1 :]) % size for axis, size in enumerate(self.sizes)
        )

    def position(self, at: Coordinates, axes: Iterable[int]) -> int:
        """A rank's number in its group along `axes`."""
        position = 0
        for axis in axes:
            position = position * self.sizes[axis] + at[axis]
        return position

    def group(self, at: Coordinates, axes: Axes) -> list[Coordinates]:
        """The ranks that differ from `at` only along `axes`, in order."""
        choices = [range(n) if axis in axes else [at[axis]] for axis, n in enumerate(self.sizes)]
        return list(itertools.product(*choices))


class Split(NamedTuple):
    dim: int
    outer: int
    inner: int
    order: int
    # If it does not divide as torch.chunk does: the length at each position along its own axis and
    # those of lower `order`, which all have counts too.
    counts: tuple[int, ...] = ()


class Factor(NamedTuple):
    """One factor of a dimension, of which a rank has `length` indices from `start`."""

    size: int
    start: int
    length: int


@dataclass(frozen=True)
class Layout:
    mesh: Mesh
    shape: Shape
    placements: tuple[Split | str, ...]  # A split, or "I", "R" or "P".

    @staticmethod
    def parse(text: str, shape: Sequence[int], mesh: Mesh) -> "Layout":
        """Reads the canonical form, as the binary prints it."""
        placements: list[Split | str] = []
        for state, dim, outer, inner, order in _PLACEMENT.findall(text):
            if state:
                placements.append(state)
                continue
            part = (int(dim), int(outer or 1), int(inner or 1))
            before = sum(isinstance(p, Split) and p[:3] == part for p in placements)
            placements.append(Split(*part, int(order or before)))
        return Layout(mesh, tuple(shape), tuple(placements))

    @staticmethod
    def whole(shape: Sequence[int], mesh: Mesh) -> "Layout":
        return Layout(mesh, tuple(shape), ("I",) * len(mesh.sizes))

    @staticmethod
    def by_batch(shape: Sequence[int], dim: int, mesh: Mesh, parts: int = 1) -> "Layout":
        """As inputs arrive: split over the axes, outermost first, until a rank has one sample of
        each of the batch's `parts`."""
        left, sizes = shape[dim] // parts, {}
        for axis, size in enumerate(mesh.sizes):
            if min(left, size) > 1:
                sizes[axis] = size
            left = -(-left // size)
        inner = parts if shape[dim] // parts % math.prod(sizes.values()) else 1
        splits = {axis: Split(dim, 1, inner, order) for order, axis in enumerate(sizes)}
        return Layout(mesh, tuple(shape), tuple(splits.get(a, "I") for a in range(len(mesh.sizes))))

    def state(self, axis: int) -> str:
        placement = self.placements[axis]
        return "S" if isinstance(placement, Split) else placement

    def splits(self, dims: Iterable[int] | None = None) -> dict[int, Split]:
        """By mesh axis, the splits of `dims`, or of any dimension."""
        wanted = range(len(self.shape)) if dims is None else [d % len(self.shape) for d in dims]
        placed = enumerate(self.placements)
        return {axis: p for axis, p in placed if isinstance(p, Split) and p.dim in wanted}

    def factors(self, dim: int, at: Coordinates) -> list[Factor]:
        """The dimension as a product of factors, outermost first."""
        factors, covered = [], 1
        # Two factors start alike if the outer one is 1, as a batch may be.
        splits = [(split, axis) for axis, split in self.splits([dim]).items()]
        splits.sort(key=lambda pair: (pair[0].outer, -pair[0].inner, pair[0].order))
        for (_, outer, inner), nested in itertools.groupby(splits, lambda pair: pair[0][:3]):
            size = self.shape[dim] // (outer * inner)
            start, length, position = 0, size, 0
            for split, axis in nested:
                position = position * self.mesh.sizes[axis] + at[axis]
                if split.counts:
                    start, length = sum(split.counts[:position]), split.counts[position]
                    continue
                chunk = -(-length // self.mesh.sizes[axis])
                skipped = min(chunk * at[axis], length)
                start, length = start + skipped, min(chunk, length - skipped)
            factors += [Factor(outer // covered, 0, outer // covered), Factor(size, start, length)]
            covered = outer * size or outer
        rest = self.shape[dim] // covered
        return [f for f in (*factors, Factor(rest, 0, rest)) if f != (1, 0, 1)]

    def local_shape(self, at: Coordinates) -> Shape:
        known: dict[Coordinates, Shape] = vars(self).setdefault("_local_shapes", {})
        if at not in known:
            split = {each.dim for each in self.splits().values()}
            known[at] = tuple(
                math.prod(factor.length for factor in self.factors(dim, at)) if dim in split else n
                for dim, n in enumerate(self.shape)
            )
        return known[at]

    def runs(self, dim: int, at: Coordinates) -> list[range]:
        """The indices of the dimension that a rank has, in the order that it stores them."""
        factors, inside = self.factors(dim, at), 1
        while factors and factors[-1].length == factors[-1].size:
            inside *= factors.pop().size
        last = factors.pop() if factors else Factor(1, 0, 1)
        rows = [0]
        for size, start, length in factors:
            rows = [row * size + index for row in rows for index in range(start, start + length)]
        starts = [(row * last.size + last.start) * inside for row in rows if last.length]
        return [range(start, start + last.length * inside) for start in starts]
