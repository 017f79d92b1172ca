"""How a module is called. A plan keeps this, so that the same graph can be captured again."""

import dataclasses
import inspect
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from shardwright._capture import functions
from shardwright._capture.ir import DTYPES, dtype_name
from shardwright._client.flags import is_recipe, suggestion
from shardwright._errors import BadInputError
from shardwright._runtime.kernels.complex_numbers import as_complex, as_real
from shardwright._spmd.layout import Shape

# The names of integer inputs that may state the sizes of others, as `image_grid_thw` does.
_SIZES = re.compile("grid|size|shape")


class Input(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    batch_dim: int | None

    def to_dict(self, name: str) -> dict[str, Any]:
        shape = ["batch" if d == self.batch_dim else n for d, n in enumerate(self.shape)]
        return {"name": name, "shape": shape, "dtype": dtype_name(self.dtype, f"input {name!r}")}


class Signature:
    """Names a forward's arguments alike, whether they are passed by position or by keyword."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        declared = inspect.signature(forward).parameters.values()
        self._positional = [p.name for p in declared if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._defaults = {p.name: p.default for p in declared if p.default is not p.empty}
        self._types = {p.name: str(p.annotation) for p in declared}

    def may_be_tensor(self, name: str) -> bool:
        """By its annotation. One that a wrapper only passes on has none of its own."""
        return "Tensor" in self._types.get(name, "Tensor")

    def by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Without those that say what their default says. Trainers' count of labels changes at
        every step, so it becomes a tensor."""
        extra = [f"*{i}" for i in range(len(args) - len(self._positional))]
        named = dict(zip(self._positional + extra, args, strict=False))
        for name, value in kwargs.items():
            if name in named:
                raise TypeError(f"forward() got multiple values for argument {name!r}")
            named[name] = value
        own = {}
        for name, value in named.items():
            if name == "num_items_in_batch" and isinstance(value, int | float):
                dtype = torch.int64 if isinstance(value, int) else torch.float32
                value = torch.full((), value, dtype=dtype, device="cpu")
            plain = value is None or isinstance(value, bool | int | float | str)
            if not (plain and name in self._defaults and self._defaults[name] == value):
                own[name] = value
        return own

    def split(self, named: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        kwargs, args = dict(named), []
        extra = [f"*{i}" for i in range(len(named)) if f"*{i}" in named]
        for name in self._positional + extra:
            if name not in kwargs and not extra:
                break
            args.append(kwargs.pop(name) if name in kwargs else self._defaults[name])
        return args, kwargs


def describe(
    value: Any, name: str, tensors: dict[str, torch.Tensor], fixed: Collection[str] = ()
) -> Any:
    """An argument in the form that a plan keeps. Its tensors are added to `tensors`, but for the
    `fixed` ones, whose values it keeps."""
    if isinstance(value, torch.Tensor) and name in fixed:
        return {"values": [value.tolist(), dtype_name(value.dtype, f"input {name!r}")]}
    if isinstance(value, torch.Tensor):
        tensors[name] = as_real(value)
        return {"complex" if value.is_complex() else "tensor": name}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) in (tuple, list):
        items = [describe(each, f"{name}[{i}]", tensors) for i, each in enumerate(value)]
        return {"tuple" if isinstance(value, tuple) else "list": items}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"dict": {k: describe(each, f"{name}[{k}]", tensors) for k, each in value.items()}}
    raise BadInputError(
        f"the argument {name!r} is a {type(value).__name__}; pass tensors, numbers, text or None, "
        "or tuples, lists or dicts of those"
    )


def rebuild(described: Any, tensors: Mapping[str, Any]) -> Any:
    if not isinstance(described, dict):
        return described
    ((kind, content),) = described.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "complex":
        pairs = tensors[content]
        return as_complex(pairs) if isinstance(pairs, torch.Tensor) else pairs
    if kind == "values":
        return torch.tensor(content[0], dtype=DTYPES[content[1]], device="cpu")
    if kind == "dict":
        return {key: rebuild(each, tensors) for key, each in content.items()}
    return (tuple if kind == "tuple" else list)(rebuild(each, tensors) for each in content)


def _complex_inputs(described: Any) -> list[str]:
    if isinstance(described, dict) and isinstance(described.get("complex"), str):
        return [described["complex"]]
    parts = described.values() if isinstance(described, dict) else described
    is_nested = isinstance(described, dict | list)
    return [name for each in parts for name in _complex_inputs(each)] if is_nested else []


def describe_inputs(
    model: torch.nn.Module, inputs: Any, fixed: Collection[str] = ()
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    if not isinstance(model, torch.nn.Module):
        raise BadInputError(f"the model is a {type(model).__name__}; give an nn.Module or a path")
    if hasattr(model, "_orig_mod"):
        raise BadInputError(
            "the model is compiled; plan the module itself, and compile after apply"
        )
    inputs = (inputs,) if isinstance(inputs, torch.Tensor) else inputs
    if not isinstance(inputs, Mapping | tuple | list):
        raise BadInputError(
            f"the inputs are a {type(inputs).__name__}; give a dict of keyword arguments or a tuple"
        )
    args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else (inputs, {})
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise BadInputError(
            f"the inputs do not suit {type(model).__name__}.forward: {error}"
        ) from None
    tensors: dict[str, torch.Tensor] = {}
    named = Signature(model.forward).by_name(args, kwargs)
    return {name: describe(value, name, tensors, fixed) for name, value in named.items()}, tensors


def _parse_dtype(given: Any) -> torch.dtype | None:
    if given is None:
        return None
    if is_recipe(given):
        raise BadInputError(f"dtype is {given!r}; capture in bf16, and give that recipe to plan()")
    text = str(given).strip().lower().removeprefix("torch.")
    dtype = DTYPES.get(text.replace("fp", "f"), getattr(torch, text, None))
    if (
        dtype not in DTYPES.values()
        or not isinstance(dtype, torch.dtype)
        or not dtype.is_floating_point
    ):
        hint = suggestion(text, ["f64", "f32", "f16", "bf16", "bfloat16", "float16", "float32"])
        raise BadInputError(f"dtype is {given!r}; use f64, f32, f16 or bf16{hint}")
    return dtype


def _batch_dims(tensors: Mapping[str, torch.Tensor], given: Any) -> dict[str, int]:
    named = dict(given) if isinstance(given, Mapping) else {}
    if any(
        not isinstance(dim, int | None)
        for dim in named.values() or [None if given == {} else given]
    ):
        raise BadInputError(f"batch_dim is {given!r}; give a number, or a dict of them by input")
    if unknown := named.keys() - tensors.keys():
        raise BadInputError(f"batch_dim names {min(unknown)!r}; the inputs are {list(tensors)}")
    usual = given if isinstance(given, int) else 0
    dims: dict[str, int] = {}
    size = None
    for name in sorted(tensors, key=lambda name: name not in named):
        shape, dim = tensors[name].shape, named.get(name, usual)
        suits = dim is not None and -len(shape) <= dim < len(shape) and size in (None, shape[dim])
        if suits:
            dims[name], size = dim % len(shape), shape[dim]
        elif named.get(name) is not None:
            raise BadInputError(f"batch_dim is {dim} for {name!r}, whose shape is {list(shape)}")
    if not dims:
        raise BadInputError("no input has a batch dimension; pass a batch, and see batch_dim")
    return dims


def length_dims(name: str, x: torch.Tensor, batch_dim: int | None, length: int | None) -> list[int]:
    """Where an input has the sequence, which is so long in the first input."""
    dims = [1 - batch_dim] if batch_dim in (0, 1) and x.dim() > 1 else []
    if "mask" in name and x.dim() > 1 and x.shape[-2:] == (length, length):
        dims = [x.dim() - 2, x.dim() - 1]
    elif "position" in name and x.dim():
        dims = [x.dim() - 1]
    return [dim for dim in dims if dim != batch_dim and x.shape[dim] == length]


def _is_decoded(model: torch.nn.Module, name: str, x: torch.Tensor) -> bool:
    """Whether it has the tokens of a transformers decoder that follows an encoder."""
    has_both = getattr(getattr(model, "config", None), "is_encoder_decoder", False) is True
    return has_both and x.dim() == 2 and (name == "labels" or name.startswith("decoder_"))


@dataclass(frozen=True)
class Call:
    arguments: dict[str, Any]
    inputs: dict[str, Input]  # At the global batch.
    dtype: torch.dtype | None
    rules: dict[str, str]
    keep_outputs: bool
    inference: bool
    # The examples of those inputs that may state the sizes of others.
    sizes: dict[str, torch.Tensor] = field(default_factory=dict, compare=False)
    # The dimensions of inputs that are traced as symbols, so that other calls may be smaller there.
    varying: frozenset[tuple[str, int]] = frozenset()
    forward_only: bool = False  # It is made under no_grad, though the plan is for training.

    @staticmethod
    def of(
        model: torch.nn.Module,
        example: Any,
        batch: int | None,
        seq: int | None,
        dtype: Any,
        batch_dim: Any,
        rules: Mapping[Any, str],
        keep_outputs: bool,
        inference: bool,
    ) -> "Call":
        arguments, tensors = describe_inputs(model, example)
        dims, compute = _batch_dims(tensors, batch_dim), _parse_dtype(dtype)
        # The sequence is the dimension beside the batch, in the first input and those like it.
        beside = {name: 1 - dim for name, dim in dims.items() if dim < 2 <= tensors[name].dim()}
        if seq and not beside:
            raise BadInputError("seq is given, but no input has a dimension beside its batch")
        length = next((tensors[name].shape[dim] for name, dim in beside.items()), None)
        inputs, paired = {}, _complex_inputs(arguments)
        for name, tensor in tensors.items():
            shape = list(tensor.shape)
            if batch and name in dims:
                shape[dims[name]] = batch
            for dim in length_dims(name, tensor, dims.get(name), length) if seq else ():
                shape[dim] = seq or 0
            if seq and _is_decoded(model, name, tensor):
                shape[1] = max(shape[1], seq)
            casts = tensor.is_floating_point() and name not in paired
            own = compute if compute and casts else tensor.dtype
            inputs[name] = Input(tuple(shape), own, dims.get(name))
        if not isinstance(rules, Mapping):
            raise BadInputError(f"rules is a {type(rules).__name__}; give a dict by operator")
        for operator, rule in rules.items():
            if not isinstance(rule, str):
                raise BadInputError(f"the rule for {operator} is {rule!r}; give text: 'bi,io->bo'")
        named_rules = {functions.type_name(operator): rule for operator, rule in rules.items()}
        sizes = {
            name: x
            for name, x in tensors.items()
            if name in arguments and _SIZES.search(name) and dims.keys() - {name}
            if not (x.is_floating_point() or x.is_meta)
        }
        return Call(arguments, inputs, compute, named_rules, bool(keep_outputs), inference, sizes)

    @property
    def fixed(self) -> list[str]:
        """The tensor arguments whose values are part of the graph."""
        return [n for n, x in self.arguments.items() if isinstance(x, dict) and "values" in x]

    def with_fixed(self, names: Collection[str]) -> "Call":
        for name in names:
            if self.sizes[name].shape != self.inputs[name].shape:
                raise BadInputError(
                    f"the model takes sizes from the values of {name!r}, so give example inputs "
                    "of the whole global batch, and leave out batch and seq"
                )
        values = {name: describe(self.sizes[name], name, {}, names) for name in names}
        return dataclasses.replace(
            self,
            arguments=self.arguments | values,
            inputs={name: x for name, x in self.inputs.items() if name not in names},
            sizes={name: x for name, x in self.sizes.items() if name not in names},
        )

    @property
    def length(self) -> int | None:
        """Of the sequence, as the planner finds it: in token ids, or else in embeddings."""
        lengths: dict[int, int] = {}
        for shape, dtype, dim in self.inputs.values():
            if dim in (0, 1) and (len(shape) == 3 or (shape[1:] and not dtype.is_floating_point)):
                lengths.setdefault(len(shape), shape[0 if dim else 1])
        return lengths.get(2) or lengths.get(3)

    @property
    def batch(self) -> int:
        return next(x.shape[x.batch_dim] for x in self.inputs.values() if x.batch_dim is not None)

    def with_batch(self, batch: int) -> "Call":
        inputs = {
            name: x._replace(
                shape=tuple(batch if d == x.batch_dim else n for d, n in enumerate(x.shape))
            )
            for name, x in self.inputs.items()
        }
        return dataclasses.replace(self, inputs=inputs)

    def varied(self) -> "Call":
        """With a batch and lengths that vary. Images' sizes take long to trace, and seldom do."""
        varying = {
            (name, dim)
            for name, x in self.inputs.items()
            for dim in range(len(x.shape))
            if dim == x.batch_dim or len(x.shape) < 4 or "mask" in name
        }
        return dataclasses.replace(self, varying=self.varying | varying)

    def with_shapes(self, shapes: Sequence[Shape]) -> "Call":
        pairs = zip(self.inputs.items(), shapes, strict=True)
        inputs = {name: x._replace(shape=shape) for (name, x), shape in pairs}
        return dataclasses.replace(self, inputs=inputs)

    def to_dict(self) -> dict[str, Any]:
        return {
            "arguments": json.dumps(self.arguments),
            "inputs": [each.to_dict(name) for name, each in self.inputs.items()],
            "dtype": dtype_name(self.dtype, "dtype") if self.dtype else "",
            "rules": self.rules,
            "keep_outputs": self.keep_outputs,
            "inference": self.inference,
        }

    @staticmethod
    def from_dict(fields: Mapping[str, Any], batch: int) -> "Call":
        try:
            inputs = {
                each["name"]: Input(
                    tuple(batch if size == "batch" else int(size) for size in each["shape"]),
                    DTYPES[each["dtype"]],
                    each["shape"].index("batch") if "batch" in each["shape"] else None,
                )
                for each in fields["inputs"]
            }
            arguments = json.loads(fields["arguments"])
            rebuild({"dict": arguments}, inputs)
            dtype = _parse_dtype(fields["dtype"] or None)
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise BadInputError(f"the plan's capture is damaged: {error!r}") from None
        return Call(
            arguments,
            inputs,
            dtype,
            dict(fields["rules"]),
            fields["keep_outputs"],
            fields["inference"],
        )
