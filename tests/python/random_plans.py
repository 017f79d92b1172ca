"""Seeded random legal plans, drawn from what `shardwright strategies` lists."""

import json
import math
import random
import re
import subprocess
import tempfile
from pathlib import Path

import shardwright as sw

MODULES = ["core_attn", "layernorm", "mlp", "moe", "moe_act"]


def states(layout):
    return [text[0] for text in re.findall(r"S\([^)]*\)|[IRP]", layout)]


def list_strategies(graph, mesh, names, *more):
    """By operator name."""
    flags = ["--cluster", f"{math.prod(mesh)}xH100", "--mesh", "x".join(map(str, mesh)), "--json"]
    with tempfile.TemporaryDirectory() as folder:
        graph.save(Path(folder, "graph.json"))
        command = ["shardwright", "strategies", Path(folder, "graph.json"), *flags, *more]
        return {
            name: json.loads(
                subprocess.check_output([*command, "--op", name], stderr=subprocess.DEVNULL)
            )["strategies"]
            for name in names
        }


def draw_staging(draw, plan):
    """Changes the cuts, recomputation, overlap, offload and buckets in a plan's fields."""
    blocks, stages = plan["blocks"], len(plan.get("pipeline", {"stages": [0]})["stages"])
    cuts = draw.sample(range(1, len(blocks)), stages - 1)
    for index, block in enumerate(blocks):
        block["stage"] = sum(cut <= index for cut in cuts)
        level = draw.choice(["none", "selective", "full", "per_op", "modules"])
        block["recompute"] = f"RECOMPUTE_{level.upper()}"
        block["recomputed_modules"] = draw.sample(MODULES, 3) if level == "modules" else []
        block["offloaded_activations"] = draw.choice([0, 0.4, 1]) if block["layer"] else 0
        block["offloaded_optimizer"] = draw.random() < 0.4
        block["offloaded_parameters"] = draw.random() < 0.3
    plan["options"]["no_overlap"] = draw.random() < 0.3
    plan["bucket_bytes"] = draw.choice([0, 1 << 10, 1 << 14, 1 << 30])
    plan["prefetch"] = draw.randrange(4)


class RandomPlans:
    def __init__(self, graph, mesh, part=None, **fixed):
        """With several `micro_batches`, `part` is the graph at the size of one."""
        self.graph, self.mesh = graph, mesh
        self.cluster = f"{math.prod(mesh) * fixed.get('pp', 1)}xH100"
        fixed = {"micro_batches": 1, **fixed}
        self.searched = sw.plan(graph, cluster=self.cluster, mesh=mesh, gap=0.05, fix=fixed)
        running = [op["name"] for op in self.searched.to_dict()["operators"] if not op["view"]]
        self.strategies = list_strategies(part or graph, mesh, running)

    def _plain(self, draw, shape, others):
        choices = [f"S({dim})" for dim, size in enumerate(shape) if int(size) > 1] + others
        return ",".join(draw.choice(choices) for _ in self.mesh)

    def draw(self, seed, staging=False):
        """With `staging`, the cuts, recomputation, overlap, offload and buckets are drawn too."""
        draw, plan = random.Random(seed), self.searched.to_dict()
        for parameter in plan["parameters"]:
            parameter["layout"] = self._plain(draw, parameter["shape"], ["I"])
            parameter.pop("optimizer_layout", None)
            parameter["gradient_with_optimizer"] = draw.random() < 0.5
            if draw.random() < 0.2:  # As under ZeRO 1 and 2.
                parameter["optimizer_layout"] = parameter["layout"]
                parameter["layout"] = self._plain(draw, parameter["shape"], ["I", "R"])
        shared = {each["tensor"]: each for each in plan["shared_tensors"]}
        for each in shared.values():
            each["layout"] = self._plain(draw, each["shape"], ["I", "R"])
            each["regather"] = draw.random() < 0.5
        offered = {}  # By tensor: the states in which its readers find it.
        for op in plan["operators"]:
            if op["view"]:
                offered[op["outputs"][0]["tensor"]] = offered.get(op["inputs"][0]["tensor"], "")
                continue

            def reachable(strategy):  # Nothing leads to a partial sum.
                return all(
                    state != "P" or offered.get(each["tensor"], "")[axis : axis + 1] == "P"
                    for each in strategy["inputs"]
                    for axis, state in enumerate(states(each["layout"]))
                )

            chosen = draw.choice(list(filter(reachable, self.strategies[op["name"]])))
            op["inputs"] = [each | {"regather": draw.random() < 0.5} for each in chosen["inputs"]]
            op["outputs"] = chosen["outputs"]
            for each in op["outputs"]:
                held = shared.get(each["tensor"], each)
                held["layout"] = each["layout"] if draw.random() < 0.5 else held["layout"]
                offered[each["tensor"]] = "".join(states(held["layout"]))
        if staging:
            draw_staging(draw, plan)
        return sw.evaluate(self.graph, cluster=self.cluster, plan=sw.Plan.from_dict(plan))
