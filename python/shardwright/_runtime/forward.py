"""The forward of a module that a plan has been applied to."""

import contextlib
import copy
import functools
import math
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwright._capture.arguments import Signature
from shardwright._capture.capture import Captured
from shardwright._errors import BadInputError, Error, PlanMismatchError
from shardwright._runtime import consistency, feeding, padding
from shardwright._runtime.branches import Branches
from shardwright._runtime.initialization import Unset
from shardwright._runtime.variant import Code, Variant
from shardwright._runtime.variant_cache import Bound, Variants
from shardwright._runtime.variant_factory import VariantFactory
from shardwright._spmd import dtensors


class _Ready(NamedTuple):
    bound: Bound
    code: Code
    seed: Tensor
    shards: dict[str, Tensor]  # This rank's, by input.
    unpad: Callable[[list[Tensor | None]], list[Tensor | None]] | None


def _install(model: nn.Module, sharded: "ShardedForward") -> None:
    @functools.wraps(type(model).forward)
    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if of(module).outdated:
            of(module).plan_again()
        return of(module).run(args, kwargs)

    def train(module: nn.Module, mode: bool = True) -> Any:
        result = type(module).train(module, mode)
        with contextlib.suppress(Error):  # A forward in this mode would raise it.
            of(module)._variants[-1].prepare()
        return result

    vars(model).update(
        _shardwright=sharded,
        forward=types.MethodType(forward, model),
        train=types.MethodType(train, model),
    )


def uninstall(model: nn.Module) -> None:
    for name in ("_shardwright", "forward", "train", "_compiled_call_impl"):
        vars(model).pop(name, None)


class ShardedForward:
    """Making one installs it in the model."""

    def __init__(
        self,
        model: nn.Module,
        factory: VariantFactory,
        captured: Captured,
        schedule: Mapping[str, Any],
        feed: str | None,
        unset: Unset,
    ) -> None:
        self._factory, self._unset = factory, unset
        self._model = model
        self.last: Variant | None = None  # It ran the last call, unless that was compiled.
        rank, signature = factory.rank, Signature(model.forward)
        parts = 1 if rank.world else factory.micro_batches
        self._feeder = feeding.Feeder(factory.call, signature, rank, parts, feed)
        self._consistency = consistency.ConsistencyCheck(factory.rank, self._feeder, self._admit)
        self._variants = [Variants(model, factory)]  # For each of the feeder's calls.
        self.own_forward = vars(model).get("forward")
        self.outdated = False  # PEFT has added, removed or renamed parameters.
        _install(model, self)
        self.planned = self._variants[0].start(captured, schedule)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedForward":
        """A copy of the module shares the code."""
        twin = object.__new__(ShardedForward)
        vars(twin).update(vars(self), _unset=copy.copy(self._unset))
        twin.own_forward = copy.deepcopy(self.own_forward, memo)
        twin._feeder, twin._variants = copy.copy(self._feeder), copy.deepcopy(self._variants, memo)
        twin._model = copy.deepcopy(self._model, memo)
        rank = self._factory.rank
        twin._consistency = consistency.ConsistencyCheck(rank, twin._feeder, twin._admit)
        return twin

    def __reduce__(self) -> Any:
        raise BadInputError("a sharded module cannot be pickled; use torch.distributed.checkpoint")

    @property
    def feeds_rows(self) -> bool:
        return self._feeder._feeds_rows

    def move_to(self, model: nn.Module) -> None:
        """To a part of the outdated model that takes the same arguments."""
        self._model, self.own_forward = model, vars(model).get("forward")
        _install(model, self)

    @torch.compiler.disable
    def plan_again(self) -> None:
        """Starts anew, under whatever has been put around the model's forward."""
        model, own = self._model, self.own_forward
        forward = own or types.MethodType(type(model).forward, model)
        feed = "rows" if self.feeds_rows else "batch" if self._feeder.feeds_whole else None
        with torch.inference_mode(False):
            made = self._factory.for_parameters(model, forward)
            outer, vars(model)["forward"] = vars(model)["forward"], forward
            ShardedForward.__init__(self, model, *made, feed, Unset([], made[0].rank.device))
        vars(model)["forward"] = outer

    @property
    def code(self) -> str:
        program = self._variants[-1].current().variant.program
        graphs = [*program.stages.values(), *program.reruns, *program.prelude]
        return "".join(graph.code for graph in graphs)

    @property
    def factory(self) -> VariantFactory:
        return self._factory

    def feed_like_a_trainer(self, positions: int | None) -> None:
        """Each rank feeds its rows. Under no_grad they may be longer than the plan's, if the caller
        keeps them few. The model has so many `positions`."""
        self._feeder.state("rows")
        self._feeder.longest_evaluated = positions or sys.maxsize

    def keep_outputs_without_gradients(self) -> None:
        """Calls under no_grad then return logits too, though they have a loss."""
        self._feeder.evaluates_outputs = True

    def _check_autocast(self, kind: str) -> None:
        if torch.is_autocast_enabled(kind) and self._factory.has_fp32_weights:
            dtype = torch.get_autocast_dtype(kind)
            raise PlanMismatchError(
                f"the call is under autocast to {dtype}, but the plan computes in torch.float32; "
                f"plan with dtype={dtype}, or call the model outside autocast"
            )

    @torch.compiler.disable
    def _add_call(self, index: int) -> None:
        self._variants.append(self._variants[0].for_call(self._feeder.calls[index]))

    def _begin(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], kind: str
    ) -> tuple[feeding.Given, Bound]:
        """Returns the call's inputs, and its code for the plan's own sizes."""
        compiling = torch.compiler.is_compiling()
        try:
            self._check_autocast(kind)
            given = self._feeder.take(args, kwargs)
            if given.call == len(self._variants):
                self._add_call(given.call)
            variants = self._variants[given.call]
            bound = variants.for_compiler() if compiling else variants.current()
            if self._unset.names and not compiling:
                self._unset.check(bound.tensors)
        except Error:
            self._consistency.refuse()
            raise
        return given, bound

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        device, feeder, check = self._factory.rank.device, self._feeder, self._consistency
        kind = "cpu" if device.type == "meta" else device.type
        given, bound = self._begin(args, kwargs, kind)
        compiling = torch.compiler.is_compiling()
        way = feeder.planned_way(given) if compiling else ""
        if not way or (way == feeding.WHOLE and bound.variant.uncounted):
            ready = self._prepare(given, bound, compiling)
            if not (compiling and ready.code.key):
                return self._run_uncompiled(ready, kind)
            code = ready.code._replace(run=ready.bound.variant.run(ready.code.key))
            results = self._run(ready.bound, code, ready.seed, ready.shards, kind)
            return self._finish(ready.bound, ready.unpad(results) if ready.unpad else results)
        variant = bound.variant
        graph = (variant.fingerprint, variant.draws, torch.is_grad_enabled())
        fed = [] if way == feeding.DISTRIBUTED else [x.detach() for x in given.tensors]
        seed = consistency.traced_check(check.token, check.name, *graph, given.call, fed, way)
        shards = feeder.shards(given, feeder.planned(given, way), feeder.rows)
        code = Code(variant.run(way), variant.sources, feeder.rows)
        return self._finish(bound, self._run(bound, code, seed, shards, kind))

    def _admit(
        self, index: int, batch: feeding.Batch, planned: Bound | None = None
    ) -> tuple[Bound, dict[str, int] | None]:
        """The variant that runs the batch; and what pads its inputs, if they need one length."""
        variants, longest = self._variants[index], padding.longest(batch.shapes)
        bound = planned = planned or variants.current()
        if planned.variant.resizing.broken(longest):
            planned.branches = planned.branches or Branches(variants, planned)
            bound = planned.branches.serving(longest)
        if len(set(batch.shapes)) == 1 or bound.variant.resizing.lets_differ(
            batch.rows, batch.shapes
        ):
            return bound, None
        call, reads_end = self._feeder.calls[index], bound.variant.resizing.reads_end
        return bound, padding.fills_for(self._model, call, batch.shapes, reads_end)

    def _with_room_for_results(self, given: feeding.Given, bound: Bound) -> Bound:
        """For a call with the whole batch. If need be, the model gets a plan that saves less."""
        whole, pairs = (
            bound.variant.uncounted,
            zip(given.tensors, bound.variant.shapes, strict=True),
        )
        assert whole is not None
        inputs = self._feeder.calls[given.call].inputs.values()
        share = max(
            x.numel() / max(math.prod(shape), 1)
            for (x, shape), own in zip(pairs, inputs, strict=True)
            if own.batch_dim is not None
        )
        if not (excess := whole.excess(share, torch.is_grad_enabled())):
            return bound
        variants = self._variants[given.call].for_whole_batch()
        try:
            bound = variants.current()
        except PlanMismatchError as error:
            raise PlanMismatchError(
                f"with the results of the whole batch, a rank would pass its memory limit by "
                f"{excess:,} bytes; plan with feed='batch', or feed each rank its plan.batch_rows()"
            ) from error
        self._variants[given.call] = variants
        return bound

    @torch.compiler.disable
    def _prepare(self, given: feeding.Given, bound: Bound, compiles: bool) -> _Ready:
        """For a call of any size."""
        feeder, planned = self._feeder, bound.variant
        graph = (planned.fingerprint, planned.draws, torch.is_grad_enabled())
        seed, batch = self._consistency.check(consistency.CallSummary(*graph, given))
        if batch.way == feeding.WHOLE and planned.uncounted:
            bound = self._with_room_for_results(given, bound)
        bound, fills = self._admit(given.call, batch, bound)
        self.last = bound.variant
        variant, own = bound.variant, batch.shapes[feeder.position % len(batch.shapes)]
        shapes = own if fills is None else padding.longest(batch.shapes)
        if len(batch.shapes) > 1:
            padded = padding.pad(feeder.calls[given.call], given.tensors, shapes, fills or {})
            given = given._replace(tensors=padded)
        code = variant.code(batch.way, batch.rows, shapes, compiles)
        if variant.lacks_groups:
            variant.connect()
        shards = feeder.shards(given, batch, code.rows)
        if compiles:
            shards = {
                name: variant.resizing.with_lengths_marked(name, x) for name, x in shards.items()
            }
        unpad = None
        if own != shapes:
            sizes = {"rows": batch.rows.total, "padded": shapes, "own": own}
            unpad = functools.partial(padding.unpad, variant=variant, **sizes)
        return _Ready(bound, code, seed, shards, unpad)

    @torch.compiler.disable
    def _run_uncompiled(self, ready: _Ready, kind: str) -> Any:
        results = self._run(ready.bound, ready.code, ready.seed, ready.shards, kind)
        return self._finish(ready.bound, ready.unpad(results) if ready.unpad else results)

    def _run(
        self, bound: Bound, code: Code, seed: Tensor, shards: Mapping[str, Tensor], kind: str
    ) -> list[Tensor | None]:
        variant = bound.variant
        if variant.lacks_groups:
            variant.connect()
        tensors = []
        for source in code.sources:
            if isinstance(source, Tensor):
                tensors.append(source)
            elif source in variant.inputs:
                tensors.append(shards[variant.inputs[source]])
            else:
                x = bound.tensors[source].get()
                if source in variant.borrowed:
                    x = dtensors.held_by(cast(DTensor, x), variant.borrowed[source])
                # Backward may need a buffer's old value.
                tensors.append(x.clone() if source in variant.buffers else x)
        with torch.autocast(kind, enabled=False):
            results, buffers = code.run(seed, *tensors)
        with torch.no_grad():
            for name, value in zip(variant.buffers, buffers, strict=True):
                bound.tensors[name].get().copy_(value)
        return [None if i is None else results[i] for i in variant.positions]

    def _finish(self, bound: Bound, results: Sequence[Tensor | None]) -> Any:
        if bound.variant.effects:
            bound.make_effects(results)
        return bound.variant.assemble(results)


def of(model: nn.Module) -> ShardedForward:
    sharded: ShardedForward | None = getattr(model, "_shardwright", None)
    if sharded is None:
        raise BadInputError("no plan has been applied to the model")
    return sharded
