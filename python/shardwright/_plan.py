"""A plan."""

import html
import json
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from shardwright._client import binary, connection, flags
from shardwright._errors import BadInputError
from shardwright._results import Findings
from shardwright._spmd.layout import Layout, Mesh

if TYPE_CHECKING:
    import torch

Module = TypeVar("Module", bound="torch.nn.Module")
Source = str | os.PathLike[str]
Front = Mapping[str, Any] | str | os.PathLike[str]


class Plan:
    """How a model runs on a cluster. It is immutable, and can be pickled.

    Get one from `plan`, `evaluate`, `Plan.load` or `Plan.from_dict`.
    """

    _text: str
    _fields: dict[str, Any]
    _kept: object = None  # The capture that it was made from, for `apply` to use again.

    def __init__(self, *args: object) -> None:
        raise TypeError("get a Plan from shardwright.plan, Plan.load or Plan.from_dict")

    @classmethod
    def _of(cls, canonical_json: str) -> "Plan":
        plan = object.__new__(cls)
        plan._text, plan._fields = canonical_json, json.loads(canonical_json)
        return plan

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        return cls._read(binary.path_argument(path))

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Plan":
        return cls._read(binary.Content("the plan", json.dumps(dict(fields))))

    @classmethod
    def _read(cls, source: binary.Argument) -> "Plan":
        return cls._of(binary.run(["export", source, "--format=json"]).decode())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the JSON that the command line writes, atomically."""
        binary.write_atomically(path, self._text)

    def to_dict(self) -> dict[str, Any]:
        """A copy of that JSON, in which 64-bit integers are strings."""
        return dict(json.loads(self._text))

    def export(self, format: str, **options: Any) -> str:
        """What `shardwright export --format` prints. Its warnings are raised as Python's.

        options: The flags of `export`, such as `launcher="slurm"`; and `server`.
        """
        flags.check_keywords("export", "export", options, without=["format"])
        server = connection.take_flags("export", options)
        return self._export(format, [*server, *flags.to_flags("export", options)], warn=True)

    def _export(
        self, format: str, given: Sequence[binary.Argument] = (), warn: bool = False
    ) -> str:
        source = binary.Content("the plan", self._text)
        return binary.run(["export", source, f"--format={format}", *given], warn=warn).decode()

    def export_onnx(self, model: str | os.PathLike[str], path: str | os.PathLike[str]) -> list[str]:
        """Writes the ONNX `model` to `path` with this plan as its device configuration.

        Returns what ONNX cannot express.
        """
        files = [f"--model={os.fspath(model)}", f"--output={os.fspath(path)}"]
        source = binary.Content("the plan", self._text)
        answer = binary.run(["export", source, "--format=onnx", *files, "--json"])
        return list(json.loads(answer)["warnings"])

    def report(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        frontier: Front | None = None,
        scaling: Front | None = None,
        compare: Front | None = None,
        **options: Any,
    ) -> str:
        """The page that `shardwright report` writes, which is also saved at `path`, if given.

        frontier, scaling, compare: What those functions returned, or their verbs saved.
        options: `server`, and how to call it.
        """
        flags.check_keywords("report", "report", options)
        arguments = [
            binary.Content("the plan", self._text),
            *connection.take_flags("report", options),
        ]
        for name, front in (("frontier", frontier), ("scaling", scaling), ("compare", compare)):
            if isinstance(front, Mapping):
                arguments += [f"--{name}", binary.Content(f"the {name}", json.dumps(dict(front)))]
            elif front is not None:
                arguments += [f"--{name}", binary.path_argument(front)]
        answer = json.loads(binary.result_of("report", arguments))
        for text in answer["warnings"]:
            warnings.warn(text, stacklevel=2)
        page: str = answer["html"]
        if path is not None:
            binary.write_atomically(path, page)
        return page

    def explain(self, op: str | None = None, **options: Any) -> Findings:
        """What limits this plan; or the runner-up layouts of the parameter or operator `op`.

        options: `alternatives`, `time_limit`, `threads`; and `server`, with how to call it.
        """
        flags.check_keywords("explain", "explain", options)
        return self._ask("explain", [], {"op": op, **options})

    def diff(
        self, other: "Plan | str | os.PathLike[str] | Mapping[str, Any]", **options: Any
    ) -> Findings:
        """What changes from this plan to a Plan, a saved one, or a layout such as "dp=8,zero=3".

        options: `server`, and how to call it.
        """
        flags.check_keywords("diff", "diff", options, without=["layout"])
        if isinstance(other, Plan):
            return self._ask("diff", [binary.Content("the other plan", other._text)], options)
        if isinstance(other, Mapping):
            return self._ask("diff", [], {"layout": other, **options})
        return self._ask("diff", [binary.path_argument(other)], options)

    def _ask(self, verb: str, files: list[binary.Argument], options: dict[str, Any]) -> Findings:
        server = connection.take_flags(verb, options)
        source = binary.Content("the plan", self._text)
        arguments = [source, *files, *server, *flags.to_flags(verb, options)]
        with tempfile.TemporaryDirectory(prefix="shardwright-") as folder:
            path = Path(folder, "findings.json")
            summary = binary.run([verb, *arguments, f"--output={path}"]).decode()
            return Findings(json.loads(path.read_bytes()), summary)

    def _repr_html_(self) -> str:
        """The report, for a notebook. A frame keeps its style and script to itself."""
        return (
            f'<iframe title="Plan" sandbox="allow-scripts" srcdoc="{html.escape(self.report())}"'
            ' style="width:100%;height:720px;border:0"></iframe>'
        )

    def __getstate__(self) -> dict[str, Any]:
        return {"_text": self._text, "_fields": self._fields}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self._fields == other._fields

    def __hash__(self) -> int:
        return hash((self._mesh, self._fields["model_name"]))

    def __str__(self) -> str:
        return self.export("summary") + "".join(f"\nwarning: {text}" for text in self.warnings)

    def __repr__(self) -> str:
        return f"<Plan for {self._fields['model_name']!r} on the mesh {self.mesh}>"

    @property
    def mesh(self) -> dict[str, int]:
        """The size of each axis, outermost first."""
        return dict(zip(self._mesh.names, self._mesh.sizes, strict=True))

    @property
    def world_size(self) -> int:
        """The devices that it runs on, which may be fewer than the cluster's."""
        return int(self._fields["devices"]) if self._has_groups else self._mesh.devices

    @property
    def _has_groups(self) -> bool:
        return bool(self._fields.get("allocation", {}).get("groups"))

    @property
    def step_seconds(self) -> float:
        """Predicted."""
        return float(self._fields["cost"]["step_seconds"])

    @property
    def parallelism(self) -> dict[str, int]:
        """`dp`, `tp`, `pp`, `vpp`, `cp`, `ep`, `zero` and `sp`; and `approximate`, if the plan is
        no conventional layout, and these are the degrees of most of its operators."""
        own = self._fields.get("parallelism", {})
        return {key: int(x) if isinstance(x, str) else x for key, x in own.items()}

    @property
    def tokens_per_second_per_device(self) -> float | None:
        """Predicted, over all the cluster's devices. None if the inputs have no sequence."""
        return float(self._fields["cost"]["tokens_per_second_per_device"]) or None

    @property
    def samples_per_second(self) -> float:
        """Predicted, for the whole cluster."""
        return float(self._fields["cost"]["samples_per_second"])

    @property
    def mfu(self) -> float:
        """Model FLOPs utilisation, predicted, as a share of the cluster's dense bf16 peak."""
        return float(self._fields["cost"]["mfu"])

    @property
    def training_days(self) -> float | None:
        """Predicted, if it was made with `tokens`."""
        days: float | None = self._fields["cost"].get("training_days")
        return days

    @property
    def training_dollars(self) -> float | None:
        """Predicted, if it was made with `tokens` and `price`."""
        dollars: float | None = self._fields["cost"].get("training_dollars")
        return dollars

    @property
    def expected_error(self) -> float:
        """Of `step_seconds`, as a share of the real time. The summary says how that is known."""
        return float(self._fields["accuracy"]["expected_error"])

    @property
    def peak_memory_bytes(self) -> int:
        """Predicted, for the fullest device."""
        return int(self._fields["cost"]["peak_memory_bytes"])

    @property
    def host_memory_bytes(self) -> int:
        """Predicted: the most that one device offloads."""
        return int(self._fields["cost"]["host_memory_bytes"])

    @property
    def fits(self) -> bool:
        """Only a plan from `evaluate` or from a NoFitError can fail to."""
        cost = self._fields["cost"]
        host_limit = int(cost.get("host_memory_limit_bytes", 0))
        on_host = host_limit == 0 or self.host_memory_bytes <= host_limit
        return on_host and self.peak_memory_bytes <= int(cost["memory_limit_bytes"])

    @property
    def warnings(self) -> list[str]:
        return list(self._fields["warnings"])

    @property
    def _mesh(self) -> Mesh:
        return Mesh.from_dict(self._fields["mesh"])

    @property
    def micro_batches(self) -> int:
        return max(int(self._fields["micro_batches"]), 1)

    @property
    def _batch_parts(self) -> set[int]:
        """How many micro-batches make up the batch. Replicas may differ in that."""
        groups = self._fields.get("allocation", {}).get("groups", ())
        own = {int(self._fields["batch"]) // int(each["micro_batch_size"]) for each in groups}
        return own or {self.micro_batches}

    @property
    def _cluster_size(self) -> int:
        return self.world_size + int(self._fields.get("allocation", {}).get("idle_devices", 0))

    @property
    def _stage_mesh(self) -> Mesh:
        if self._has_groups:
            raise BadInputError("the plan's groups of devices have meshes of their own")
        mesh, skipped = self._mesh, int("pipeline" in self._fields)
        return Mesh(mesh.names[skipped:], mesh.sizes[skipped:])

    @property
    def _schedule(self) -> str:
        """As a layout names it."""
        name: str = self._fields.get("pipeline", {}).get("schedule", "SCHEDULE_UNSPECIFIED")
        name = name.removeprefix("SCHEDULE_").lower().replace("_", "-")
        return "1f1b" if name == "unspecified" else name

    @property
    def _holders(self) -> dict[str, tuple[int, ...]]:
        """By parameter, the pipeline ranks that have it."""
        stages = self._fields.get("pipeline", {}).get("stages") or [{"rank": 0}]
        return {
            each["name"]: tuple(sorted({stages[stage]["rank"] for stage in each["stages"] or [0]}))
            for each in self._fields["parameters"] + self._fields["buffers"]
        }

    def batch_rows(self, rank: int | None = None) -> range:
        """The samples of each global batch that a rank feeds; by default, this rank.

        The ranks along a pipeline feed the same ones, unless the plan has groups of devices or
        leaves some ranks of this job idle. Each rank then has its own.
        """
        batch = int(self._fields["options"]["batch"])
        if batch == 0:
            raise BadInputError("the plan does not state its batch; make it with batch=N")
        dist = sys.modules.get("torch.distributed")
        own, started = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "0"))
        if dist and dist.is_initialized():
            own, started = dist.get_rank(), dist.get_world_size()
        rank = own if rank is None else rank
        size = started if started == self._cluster_size else self.world_size
        if not 0 <= rank < size:
            raise BadInputError(f"rank is {rank}; the plan has ranks 0 to {size - 1}")
        mesh, parts = Mesh.line(size), 1
        if not self._has_groups and size == self.world_size:
            mesh, parts = self._stage_mesh, self.micro_batches
        runs = Layout.by_batch([batch], 0, mesh, parts).runs(0, mesh.coordinates(rank))
        return runs[0] if runs else range(0)

    def for_module(self, model: "torch.nn.Module", inputs: Any = None) -> "Plan":
        """The plan that runs when this one is applied to `model`, with its own time and memory.

        A plan from a config.json is carried over to the module's captured graph.
        inputs: An example of the real calls, if those have other arguments, such as a mask.
        """
        from shardwright._runtime.apply import for_module

        return for_module(self, model, inputs)

    def apply(
        self,
        model: Module,
        *,
        device: "torch.device | str | None" = None,
        init: "Source | Callable[[Module], object] | Mapping[str, torch.Tensor] | None" = None,
        master_weights: bool = True,
        feed: Literal["rows", "batch"] | None = None,
    ) -> Module:
        """Shards `model` in place, and returns it. Every rank must call this.

        The plan was made from this module, or from the config.json that it was built from.
        device: Where this rank computes. By default, its accelerator if it has one.
        init: For tensors on the meta device: a pretrained model's folder or name on the hub, their
            values by name, or a function that initializes the model. Otherwise the modules' own
            initializers are used.
        master_weights: Store trained parameters of a narrower type in fp32, as the plan assumes.
        feed: Whether each rank passes its own `batch_rows()`, or the whole batch. By default the
            first call settles that.
        """
        from shardwright._runtime.apply import apply

        apply(self, model, device, init, master_weights, feed)
        return model
