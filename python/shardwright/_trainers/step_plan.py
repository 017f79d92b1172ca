"""From the plan of one call to that of a trainer's whole optimizer step, and back."""

import collections
import json
from typing import Any

from shardwright._plan import Plan
from shardwright._results import Findings

_TIMES = ("step", "compute", "communication", "exposed_communication", "bubble", "host")


class _WholeStep(Plan):
    """What needs the graph is answered for one call."""

    _call: Plan

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_call": self._call}

    def save(self, *args: Any, **kwargs: Any) -> None:
        self._call.save(*args, **kwargs)

    def export(self, format: str, **options: Any) -> str:
        of_call = format in ("trace", "dot")
        return (self._call.export if of_call else super().export)(format, **options)

    def report(self, *args: Any, **kwargs: Any) -> str:
        return self._call.report(*args, **kwargs)

    def explain(self, *args: Any, **kwargs: Any) -> Findings:
        return self._call.explain(*args, **kwargs)


def _busiest(plan: Plan) -> dict[str, float]:
    """The seconds of each kind of pass and of the update, on the rank that has most."""
    sums: dict[str, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for event in json.loads(plan._export("trace"))["traceEvents"]:
        if event.get("cat") == "compute":
            sums[event["name"]][event["pid"]] += event["dur"]
    return {name: max(each.values()) / 1e6 for name, each in sums.items()}


def forward_seconds(plan: Plan) -> float:
    return _busiest(plan)["forward"]


def of_calls(plan: Plan, calls: int, other_seconds: float, other_bytes: int) -> Plan:
    """The plan runs so many `calls` for one update. Beside each, a reference model takes the
    `other_seconds`, and `other_bytes` of each device."""
    if calls == 1 and not other_seconds and not other_bytes:
        return plan
    fields = plan.to_dict()
    cost, update = fields["cost"], _busiest(plan).get("update", 0.0)
    added = calls * other_seconds - (calls - 1) * update
    for name in _TIMES:
        own = cost.get(f"{name}_seconds", 0) * calls
        cost[f"{name}_seconds"] = own + added if name in ("step", "compute") else own
    slowing = cost["step_seconds"] / (calls * plan.step_seconds)  # For each sample.
    for name in ("tokens_per_second_per_device", "samples_per_second", "mfu"):
        cost[name] /= slowing
    for name in cost.keys() & {"training_days", "training_dollars"}:
        cost[name] *= slowing
    cost["host_seconds"] = min(cost["host_seconds"], cost["compute_seconds"])
    for holder, key in (
        (cost, "peak_memory_bytes"),
        (cost, "memory_limit_bytes"),
        (cost["memory"], "parameter_bytes"),
    ):
        holder[key] = str(int(holder[key]) + other_bytes)
    for each in fields["baselines"]:
        each["step_seconds"] = each["step_seconds"] * calls + added
        each["peak_memory_bytes"] = str(int(each["peak_memory_bytes"]) + other_bytes)
    for each in fields["collectives"]:
        each |= {"count": each["count"] * calls, "seconds": each["seconds"] * calls}
    # What the search proved is of one call.
    fields.pop("search", None)
    fields["status"] = "STATUS_FEASIBLE" if plan.fits else fields["status"]
    batch = str(int(fields["batch"]) * calls)
    fields["options"]["batch"] = fields["batch"] = batch
    fields["micro_batches"] = str(plan.micro_batches * calls)
    if calls > 1:  # Its batch is that of one call.
        del fields["graph_gzip"]
    whole = _WholeStep._of(Plan.from_dict(fields)._text)
    vars(whole)["_call"] = plan
    return whole


def for_one_call(plan: Plan, rows: int) -> Plan:
    """Its decisions for a batch of so many rows, in micro-batches that are no larger."""
    fields = {key: x for key, x in plan._fields.items() if key != "capture"}
    most = max(int(fields["batch"]) // plan.micro_batches, 1)
    count = next(n for n in range(-(-rows // most), rows + 1) if rows % n == 0)
    own = {"options": fields["options"] | {"batch": rows}, "batch": rows, "micro_batches": count}
    return Plan._of(json.dumps(fields | own))


def choices_for_one_call(given: Any, calls: int) -> Any:
    """A layout or `fix` counts the micro-batches of the whole step."""
    if isinstance(given, list | tuple):
        return [choices_for_one_call(each, calls) for each in given]
    if isinstance(given, str):
        pairs = [each.partition("=") for each in given.split(",")]
        if not any(key.strip() == "micro_batches" for key, _, _ in pairs):
            return given
        given = {key.strip(): value for key, _, value in pairs}
    if not isinstance(given, dict) or not str(given.get("micro_batches")).strip().isdecimal():
        return given
    return given | {"micro_batches": -(-int(given["micro_batches"]) // calls)}
