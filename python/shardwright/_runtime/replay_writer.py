"""Writes a block's Replay: the calls to it in the forward pass, and the code that it runs."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from torch import fx

from shardwright._capture.ir import Value
from shardwright._runtime import regather
from shardwright._runtime.op_context import Writer
from shardwright._runtime.operand_resharding import Copy, Fields, RankPlan, Reader
from shardwright._runtime.replay import Replay


def is_replayed(planned: Fields) -> bool:
    return planned.get("replay") in ("REPLAY_KEEPING_RESULTS", "REPLAY_DROPPING_RESULTS")


class ReplayWriter:
    def __init__(
        self, rank_plan: RankPlan, outside: tuple[Writer, Reader], inside: tuple[Writer, Reader]
    ) -> None:
        self._rank_plan = rank_plan
        (self._writer, self._reader), (self._inside, self._inside_reader) = outside, inside
        self.node = self._writer.call(Replay)
        self._gathered: set[Value] = set()

    def _take(self, x: fx.Node, remat: fx.Node | None, offload: fx.Node | None) -> fx.Node:
        self._writer.call(Replay.keep, self.node, x, remat, offload)
        return self._inside.call(Replay.take, self._inside.given)

    def _input(self, read: Fields, copy: Copy, offload: fx.Node | None) -> fx.Node:
        value = self._rank_plan.values[read["value"]]
        if not self._rank_plan.planned[value.name].get("to_held", read["route"])["repeated"]:
            return self._take(copy.node, copy.remat, offload)
        if value not in self._gathered:
            self._gathered.add(value)
            source = self._reader.nodes[value], self._reader.remats.get(value)
            self._inside_reader.nodes[value] = self._take(*source, offload)
        return self._inside_reader.read(read).node

    def add(
        self,
        planned: Fields,
        copies: Sequence[Copy],
        offload: fx.Node | None,
        run: Callable[[list[fx.Node]], object],
    ) -> None:
        """An operator that has read `copies`. `run` writes it inside, on the inputs given."""
        inside, pairs = self._inside, zip(planned["inputs"], copies, strict=True)
        inputs = [self._input(read, copy, offload) for read, copy in pairs]
        if planned["exchanges_once"]:
            inside.call(Replay.exchange_once, inside.given, inside.hooks)
        run(inputs)
        if planned["exchanges_once"]:
            inside.call(regather.SavedTensorHooks.close, inside.hooks)
        if planned["replay"] == "REPLAY_DROPPING_RESULTS":
            for value in self._rank_plan.ops[planned["name"]].outputs:
                inside.call(Replay.give, inside.given, self._inside_reader.nodes[value])
                self._reader.remats[value] = self._writer.call(Replay.result, self.node)

    @contextlib.contextmanager
    def dropping(self, planned: Fields) -> Iterator[None]:
        """Around that operator's kernel outside, once the hooks have begun it."""
        node = self._writer.call(Replay.drop_saved, self.node, self._writer.hooks)
        if planned["exchanges_once"]:
            self._writer.call(Replay.exchange_once, self.node, self._writer.hooks)
        yield
        while (node := node.next).op != "root":
            node.meta["replayed"] = True

    def finish(self, code: fx.GraphModule) -> None:
        writer = self._writer
        writer.eager |= self._inside.eager
        arguments = writer.seed, writer.listed, writer.micro_batch
        writer.call(Replay.finish, self.node, *arguments, code=code)
