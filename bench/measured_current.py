"""The published runs of 2024 to 2026 that `evaluate` can express. Nothing is fitted to them."""

import json
import shlex
from pathlib import Path

from measured_kernels import read
from measured_steps import CUSTOM_DEVICES, Step

# Each framework's nearest runtime. What it adds, such as overlap or compiling, counts as error.
RUNTIMES = {"nemo": "megatron", "automodel": "fsdp", "torchtitan": "torchtitan"}
LAYOUT_KEYS = ("dp", "tp", "pp", "vpp", "cp", "ep", "micro", "zero", "sp")
MODEL_TYPES = ("llama", "qwen2", "qwen3", "gpt2", "mixtral", "qwen3_moe", "deepseek_v3")
DEVICES = ("H100", "H100-96GB", "H200", "B200", "MI300X")


def _cluster(text: str, folder: Path) -> str:
    nodes, node, device = text.split("x", 2)
    if device != "H100-96GB":
        return text
    levels = [{"size": int(node)}, {"size": int(nodes)}]
    path = folder / f"{text}.json"
    path.write_text(json.dumps({"device": CUSTOM_DEVICES["H100-HBM2e-96-500W"], "levels": levels}))
    return str(path)


def load(data: Path, folder: Path) -> list[Step]:
    """Full training in bf16, of a model type and on a device that we have."""
    steps = []
    for row in read(data, "current_runs.csv"):
        words = shlex.split(row["arguments"])
        flags = dict(zip(words[::2], words[1::2], strict=True))
        if flags.get("--dtype") != "bf16" or {"--lora", "--mtp"} & set(flags):
            continue
        model = data / "configs" / f"{row['model']}.json"
        given = dict(each.split("=") for each in flags["--layout"].split(","))
        if (
            json.loads(model.read_text())["model_type"] not in MODEL_TYPES
            or flags["--cluster"].split("x", 2)[2] not in DEVICES
            or given.get("etp", given.get("tp")) != given.get("tp")
            or int(given.get("ep", 1)) > int(given["dp"])
        ):
            continue
        runtime, recompute = RUNTIMES[given["runtime"]], given["recompute"]
        layout = {key: given[key] for key in LAYOUT_KEYS if key in given} | {
            "recompute": recompute if recompute in ("none", "full") else "selective",
            "runtime": runtime,
        }
        job = {
            "model": str(model),
            "cluster": _cluster(flags["--cluster"], folder),
            "batch": flags["--batch"],
            "seq": flags["--seq"],
            "layout": ",".join(f"{key}={value}" for key, value in layout.items()),
        }
        names = {"source": row["group"], "sweep": row["id"], "status": "ok"}
        steps.append(Step(row | names | {"step_time_s": row["step_seconds"]}, job, runtime))
    return steps
