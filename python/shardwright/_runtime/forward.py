"""The forward of a module that a plan has been applied to."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwright import _api
from shardwright._capture import state
from shardwright._capture.arguments import Signature
from shardwright._capture.capture import Captured, capture_module
from shardwright._errors import PlanMismatchError
from shardwright._graph import Graph
from shardwright._plan import Plan
from shardwright._runtime import feeding, matching, program, regather
from shardwright._runtime.groups import Rank


class _Variant:
    """The code for one setting of train(), eval() and requires_grad."""

    def __init__(
        self, captured: Captured, schedule: Mapping[str, Any], rank: Rank, own: program.Program
    ) -> None:
        self.program = own
        self.inputs = {value.name: name for name, value in captured.inputs.items()}
        reads = [read for op in schedule["operators"] for read in op["inputs"]]
        returning = {read["value"] for read in reads + schedule["outputs"] if read["gradient"]}
        self.trained = [x.name for x in captured.parameters if x.name in returning]
        self.buffers = list(captured.new_buffers)
        self.assemble = captured.assemble
        results = list(dict.fromkeys(x for x in captured.results if x))
        self.positions = [None if x is None else results.index(x) for x in captured.results]
        outputs = [feeding.Output(ending, captured.call.batch, rank) for ending in own.endings]
        by_value = dict(zip(captured.outputs, outputs, strict=True))
        self._outputs = outputs[: len(results)]
        self._new_buffers = [by_value.get(x) for x in captured.new_buffers.values()]
        self.run = {way: self._as_one_operator(way) for way in feeding.WAYS}

    def _as_one_operator(self, way: str) -> Callable[..., tuple[list[Tensor], list[Tensor]]]:
        """torch.compile traces this by running it, and does not read its Python."""

        def run_program(seed: Tensor, *tensors: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            with regather.Notes() as notes:
                ends, buffers = self.program.code.forward(seed, notes, tensors)
            results = [own.give(x, way) for own, x in zip(self._outputs, ends, strict=False)]
            pairs = zip(self._new_buffers, buffers, strict=True)
            return results, [own.give(x, feeding.WHOLE) if own else x for own, x in pairs]

        traced: Callable[..., Any] = torch.compiler.allow_in_graph(run_program)
        return traced


class ShardedForward:
    def __init__(
        self,
        plan: Plan,
        model: nn.Module,
        captured: Captured,
        schedule: Mapping[str, Any],
        rank: Rank,
        seed: int,
        dropout: bool,
    ) -> None:
        self._plan, self._rank, self._dropout = plan, rank, dropout
        self._call, self._original = captured.call, model.forward
        self._modules = list(model.modules())
        self._tensors = state.held_tensors(model)
        self._stored_dtypes = {name: held.get().dtype for name, held in self._tensors.items()}
        self._compute_dtypes = self._stored_dtypes | {x.name: x.dtype for x in captured.parameters}
        self._layouts = {
            each["name"]: each["layout"]
            for each in schedule["values"]
            if each["name"] in self._tensors and self._tensors[each["name"]].is_parameter
        }
        self._feeder = feeding.Feeder(self._call, Signature(self._original), rank)
        self._seed = torch.tensor(seed, device="cpu")
        self._variants = {self._setting(): self._generate(captured, schedule)}

    @property
    def code(self) -> str:
        return self._variant().program.code.code

    def _setting(self) -> tuple[Any, ...]:
        tensors = [held.get() for held in self._tensors.values()]
        return (
            *[module.training for module in self._modules],
            *[x.requires_grad for x in tensors],
            *[x.dtype for x in tensors],
        )

    def _variant(self) -> _Variant:
        setting = self._setting()
        if setting not in self._variants:
            self._add_variant()
        return self._variants[setting]

    def _generate(self, captured: Captured, schedule: Mapping[str, Any]) -> _Variant:
        own = program.generate(captured, schedule, self._rank, self._stored_dtypes, self._dropout)
        return _Variant(captured, schedule, self._rank, own)

    @torch.compiler.disable
    def _add_variant(self) -> None:
        for name, held in self._tensors.items():
            if held.get().dtype != self._stored_dtypes[name]:
                raise PlanMismatchError(
                    f"{name!r} has become {held.get().dtype} since the plan was applied; "
                    "plan with that dtype"
                )
        plan, options = self._plan, self._plan._fields["options"]
        with torch.inference_mode(False):
            captured = capture_module(
                self._modules[0],
                self._call,
                options["inference"],
                self._original,
                self._compute_dtypes,
            )
            if found := matching.difference(plan, captured):
                plan = self._plan_again(captured, found)
            self._variants[self._setting()] = self._generate(
                captured, matching.schedule_of(plan, captured)
            )

    def _plan_again(self, captured: Captured, difference: str) -> Plan:
        warnings.warn(
            f"in this mode the model's graph is not the plan's ({difference}), so it gets a "
            "plan of its own, in which the parameters lie where they are",
            stacklevel=2,
        )
        fields = self._plan._fields
        return _api.plan(
            Graph(captured.to_dict()),
            cluster=fields["cluster"],
            mesh=self._rank.mesh.sizes,
            pin=self._layouts,
            memory=max(int(fields["cost"]["memory_limit_bytes"]), self._plan.peak_memory_bytes),
            optimizer="sgd" if fields["options"]["optimizer"] == "OPTIMIZER_SGD" else "adamw",
            inference=fields["options"]["inference"],
        )

    def _reserve_gradients(self, variant: _Variant) -> None:
        """A step then takes the plan's memory whether or not the loop accumulates gradients."""
        for name in variant.trained:
            parameter = self._tensors[name].get()
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        shards, way = self._feeder.take(args, kwargs)
        variant, compiling = self._variant(), torch.compiler.is_compiling()
        kind = "cpu" if self._rank.device.type == "meta" else self._rank.device.type
        if not compiling and torch.is_grad_enabled():
            self._reserve_gradients(variant)
        if not compiling and torch.is_autocast_enabled(kind):
            warnings.warn(
                "autocast has no effect on a planned model; plan it with dtype='bf16'", stacklevel=5
            )
        tensors = []
        for source in variant.program.tensors:
            if isinstance(source, Tensor):
                tensors.append(source)
            elif source in variant.inputs:
                tensors.append(shards[variant.inputs[source]])
            else:
                x = self._tensors[source].get()
                x = x.clone() if source in variant.buffers else x  # Backward may need the old one.
                tensors.append(x.to_local() if compiling and isinstance(x, DTensor) else x)
        with torch.autocast(kind, enabled=False):
            results, buffers = variant.run[way](self._seed.clone(), *tensors)
        with torch.no_grad():
            self._seed.add_(1)
            for name, value in zip(variant.buffers, buffers, strict=True):
                self._tensors[name].get().copy_(value)
        return variant.assemble([None if i is None else results[i] for i in variant.positions])
