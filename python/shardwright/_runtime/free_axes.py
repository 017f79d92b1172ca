"""Finds the mesh axes along which ranks may have different lengths, as they may under DDP.

Such an axis splits the batch as it is fed, and nothing that has a length travels along it. The same
walk over the plan checks that its layouts still suit each other at other sizes.
"""

import itertools
from typing import Any

from shardwright._capture.ir import Op, Unsupported, Value
from shardwright._capture.sizes import Size, sizes_in
from shardwright._runtime.operand_resharding import Fields
from shardwright._runtime.varying_layouts import VaryingLayout
from shardwright._runtime.varying_plan import VaryingPlan
from shardwright._spmd.layout import Axes, Layout


class _Walk:
    def __init__(self, plan: VaryingPlan) -> None:
        self._plan, self.bound = plan, set[int]()
        self._every = range(len(plan.rank.mesh.sizes))
        self._names = [axis["name"] for axis in plan.schedule["mesh"]["axes"]]

    def has_length(self, value: Value) -> bool:
        plan = self._plan
        return any(x.names - plan.batch_symbols for x in sizes_in(list(plan.twin(value).shape)))

    def layout(self, value: Value, text: str | None = None) -> Layout:
        layout = self._plan.layout(value, text)
        if isinstance(layout, VaryingLayout) and self.has_length(value):
            self.bound |= layout.splits().keys() - layout.by_rows
        return layout

    def _follow(self, value: Value, layout: Layout, route: Fields | None) -> Layout:
        for step in route["steps"] if route else ():
            axes, after = (
                [*map(self._names.index, step["axes"])],
                self.layout(value, step["layout"]),
            )
            states = layout.state(axes[0]) + after.state(axes[0])
            is_local = states in ("RS", "RI") or (states in ("IS", "IR") and not value.trained)
            if self.has_length(value) and not is_local:
                self.bound.update(axes)
            _check_same(layout, after, [axis for axis in self._every if axis not in axes])
            layout = after
        return layout

    def read(self, read: Fields) -> Layout:
        plan, value = self._plan, self._plan.values[read["value"]]
        if value.role == "parameter":
            return self.layout(value, None if read["views"] else read["layout"])
        layout = self._follow(value, self.layout(value), plan.planned[value.name].get("to_held"))
        layout = self._follow(value, layout, read["route"])
        for view in read["views"]:
            op = plan.ops[view["operator"]]
            value, before = op.outputs[0], layout
            layout = self.layout(value, view["layout"])
            if op.type == "reshape":
                _check_same(before, layout, self._every)
        return self.layout(value, read["layout"])

    def operator(self, op: Op, planned: Fields, counts: bool) -> None:
        """It `counts` if it has a size as an argument."""
        inputs = [self.read(read) for read in planned["inputs"]]
        outputs = [self.layout(value) for value in op.outputs]
        self.bound.update(planned.get("exchanges_along", ()))
        if op.type == "reshape":
            _check_same(inputs[0], outputs[0], self._every)
        if op.foreign and "(" in op.attrs.get("rule", ""):
            raise Unsupported(f"the rule of {op.type} merges dimensions")
        corners, twin = self._plan.varying.corners, self._plan.twin
        constants = (twin(x) for x in op.inputs if x.role == "constant")
        counts = counts or any(corners.varies(x) and not sizes_in(list(x.shape)) for x in constants)
        if not (counts or any(map(self.has_length, op.inputs))):
            return
        if op.type == "batch_norm":  # Its statistics count on one length.
            self.bound.update(inputs[0].splits())
        for value, layout in zip(op.outputs, outputs, strict=True):
            if not self.has_length(value):  # What is the same on all ranks must not depend on it.
                split = {axis for each in inputs for axis in each.splits()}
                whole = (axis for axis in self._every if layout.state(axis) in "IR")
                self.bound.update(axis for axis in whole if axis not in split)


def _check_same(one: Layout, two: Layout, axes: Any) -> None:
    """That these axes split the same factor in both."""
    if not (isinstance(one, VaryingLayout) and isinstance(two, VaryingLayout)):
        return
    for axis in one.parts.keys() & two.parts.keys() & set(axes):
        (outer, factor), (other, its) = one.position(axis), two.position(axis)
        if outer != other or (Size in (type(factor), type(its)) and factor != its):
            raise Unsupported("the plan splits a product of sizes in two ways")


def free_axes(plan: VaryingPlan) -> Axes:
    walk, schedule = _Walk(plan), plan.schedule
    counting = {op.name for op in plan.varying.counting}
    for planned in schedule["operators"]:
        counts = not counting.isdisjoint([planned["name"], *planned["fused"]])
        walk.operator(plan.ops[planned["name"]], planned, counts)
    for value, read in zip(plan.captured.outputs, schedule["outputs"], strict=True):
        layout = walk.read(read)
        if walk.has_length(value):
            walk.bound.update(set(plan.rows.axes) - layout.splits().keys())
        axes = tuple(layout.splits())
        is_fed = axes == plan.rows.axes == getattr(layout, "by_rows", ())
        if axes and type(plan.batch) is Size and not is_fed:
            raise Unsupported("a result is not split as the inputs are")
    for arrival in itertools.chain(*(stage["arrivals"] for stage in schedule["stages"])):
        walk.layout(plan.values[arrival["value"]], arrival["layout"])
    return tuple(axis for axis in plan.rows.axes if axis not in walk.bound)
