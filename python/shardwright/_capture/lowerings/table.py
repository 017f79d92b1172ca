"""The lowerings by operator name."""

from collections.abc import Callable

from shardwright._capture.aten import AtenCall
from shardwright._capture.builder import Builder
from shardwright._capture.ir import Value

# None declines the call, which is then decomposed, or else left as an unknown operator.
Lowered = Value | list[Value] | None
Lowering = Callable[[Builder, AtenCall], Lowered]

LOWERINGS: dict[str, Lowering] = {}


def lowers(names: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names.split(), lowering))
        return lowering

    return register
