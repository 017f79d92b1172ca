"""Sums over all the micro-batches of a batch. passes/micro_batch.h says which graphs have them.

Each micro-batch runs the whole graph, but an operator that sums over the batch hands its readers a
total: the whole batch's if that is known, or else the sum so far. The gradient of the total is
that of each of its parts. So the last micro-batch ends with the whole batch's results.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from shardwright._runtime.micro_batches import MicroBatch
from shardwright._spmd import resharding
from shardwright._spmd.groups import Group

if TYPE_CHECKING:
    from shardwright._runtime.operand_resharding import RankPlan
    from shardwright._runtime.program import Numbered, _Graph

Key = str | int  # A value's name; or for a count of labels, its loss's number.


class Totals:
    """Those of one call. Micro-batches must come in order."""

    def __init__(self, count: int, add_replicas: Callable[[Key, Tensor], Tensor]) -> None:
        self.known: dict[Any, Tensor] = {}
        self._count, self._add_replicas = count, add_replicas
        self._running: dict[Key, tuple[int, Tensor]] = {}

    def add(self, key: Key, index: int, part: Tensor, group: Group | None = None) -> Tensor:
        """An operator that is recomputed adds nothing. The `group` has the other rows."""
        if key in self.known:
            return self.known[key]
        added, total = self._running.get(key, (-1, None))
        if total is not None and index <= added:
            return total
        wide = torch.promote_types(part.dtype, torch.float32) if part.is_floating_point() else None
        total = part.detach().to(wide or part.dtype) + (0 if total is None else total)
        self._running[key] = index, total
        if index + 1 == self._count:
            del self._running[key]
            total = group.all_reduce(total) if group else total
            total = self.known[key] = self._add_replicas(key, total)
        return total


def _total(x: Tensor, micro_batch: MicroBatch, *, key: str) -> Tensor:
    assert micro_batch.totals is not None
    total = micro_batch.totals.add(key, micro_batch.index, x)
    return resharding.paired(x, lambda _: total.to(x.dtype, copy=True), resharding.unchanged)


def _count(x: Tensor, micro_batch: MicroBatch, *, key: int, group: Group | None) -> None:
    assert micro_batch.totals is not None
    micro_batch.totals.add(key, micro_batch.index, x, group)


def _gradient_once(x: Tensor, micro_batch: MicroBatch) -> Tensor:
    """Zeros still flow, since collectives wait for them."""
    return (
        x if micro_batch.settles else resharding.paired(x, resharding.unchanged, torch.zeros_like)
    )


def operands(
    rank_plan: "RankPlan", graph: "_Graph", planned: Mapping[str, Any], nodes: Sequence[Any]
) -> list[Any]:
    """What meets a late total, such as a weight's penalty, has its gradient in one micro-batch."""
    late = [read["value"] in rank_plan.batching.late for read in planned["inputs"]]
    return [
        graph.writer.call(_gradient_once, node, graph.writer.micro_batch)
        if any(late) and read["gradient"] and not is_late
        else node
        for read, node, is_late in zip(planned["inputs"], nodes, late, strict=True)
    ]


def substitute(rank_plan: "RankPlan", graph: "_Graph", planned: Mapping[str, Any]) -> None:
    """Puts totals in the place of the operator's sums over the batch."""
    nodes, writer = graph.reader.nodes, graph.writer
    for value in rank_plan.ops[planned["name"]].outputs:
        if value.name in rank_plan.batching.totals:
            nodes[value] = writer.call(_total, nodes[value], writer.micro_batch, key=value.name)


def _counts_labels(rank_plan: "RankPlan", planned: Mapping[str, Any]) -> bool:
    op = rank_plan.ops[planned["name"]]
    is_mean = hasattr(op.kernel, "count") and op.attrs.get("reduction") == "mean"
    return is_mean and rank_plan.batching.where(op.inputs[0]) is not None


def write_prelude(
    rank_plan: "RankPlan", new_graph: Callable[[], "_Graph"], own: Sequence["Numbered"]
) -> list[fx.GraphModule]:
    """The code for the totals and the counts of labels that these operators need beforehand. They
    depend on no parameter, so any stage can work them out. Each code needs those before it."""
    operators = list(enumerate(rank_plan.schedule["operators"]))
    early = rank_plan.batching.totals - rank_plan.batching.late
    labels = {
        n: [read for read in op["inputs"][1:] if "of_head" not in read]
        for n, op in own
        if _counts_labels(rank_plan, op)
    }
    made = {n: {x.name for x in rank_plan.ops[op["name"]].outputs} for n, op in operators}

    def behind(needed: set[str]) -> list["Numbered"]:
        found = []
        for number, planned in reversed(operators):
            if made[number] & needed:
                needed = needed | {read["value"] for read in planned["inputs"]}
                found.append((number, planned))
        return found[::-1]

    def names(reads: Sequence[Mapping[str, Any]]) -> set[str]:
        return {read["value"] for read in reads}

    wanted = {name for n, _ in own for name in made[n] & early}.union(*map(names, labels.values()))
    rounds: dict[str, int] = collections.defaultdict(int)  # How many a value has to wait for.
    sums: dict[int, set[str]] = collections.defaultdict(set)
    for number, planned in behind(wanted):
        waits = max((rounds[name] for name in names(planned["inputs"])), default=0)
        for name in made[number]:
            rounds[name] = waits + (name in early)
            if name in early:
                sums[waits].add(name)
    counts: dict[int, list[int]] = collections.defaultdict(list)
    for number, reads in labels.items():
        counts[max(rounds[name] for name in names(reads))].append(number)
    codes = []
    for turn in sorted(sums.keys() | counts.keys()):
        graph = new_graph()
        for numbered in behind(sums[turn].union(*(names(labels[n]) for n in counts[turn]))):
            graph.operator(numbered)
        for number in counts[turn]:
            site = graph.site(*operators[number])
            kernel: Any = rank_plan.ops[operators[number][1]["name"]].kernel
            part = kernel.count(site, *(graph.reader.read(read).node for read in labels[number]))
            group = site.group(site.summed_axes)
            graph.writer.call(_count, part, graph.writer.micro_batch, key=number, group=group)
        codes.append(graph.writer.finish(None))
    return codes
