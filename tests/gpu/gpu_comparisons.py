"""Small models under plans for one device, each beside the plain model in fp32."""

import contextlib
import copy
import dataclasses
import functools
import importlib.util
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers as hf
from checkout import ROOT
from gpu_rows import Row, judged, within
from ranks import whole, whole_gradients
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import shardwright as sw
from shardwright._spmd.groups import Group

FUSED_ATTENTION = "flash_attention|cudnn_attention"
ANY_FUSED_ATTENTION = f"{FUSED_ATTENTION}|efficient_attention"
# Of a gradient's norm.
TOLERANCES = {"f32": 1e-3, "bf16": 5e-2, "f16": 1e-2, "fp8": 2e-1, "fp8-rowwise": 2e-1}
TOLERANCES["mxfp8"] = TOLERANCES["fp8"]
UPDATE_TOLERANCE = 2e-2  # Of an update's norm. Clipping may round a gradient to bf16.
STEPS = 3


@contextlib.contextmanager
def one_rank(device):
    backend = dist.get_default_backend_for_device(device)
    torch.get_device_module(device).set_device(device)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def _never_waiting(device):
    """Inside, the host may not wait for the device."""
    if device.type == "cpu":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _error(found, wanted):
    """The worst tensor's. One that is all but zero is measured against the largest."""
    floor = 1e-3 * max(x.norm() for x in wanted.values())
    errors = [(found[name] - x).norm() / x.norm().maximum(floor) for name, x in wanted.items()]
    return torch.stack(errors).nan_to_num(torch.inf).max().item()


@dataclasses.dataclass(frozen=True)
class Case:
    layout: str = "dp=1"
    dtype: str = "bf16"
    family: str = "llama"
    config: dict = dataclasses.field(default_factory=dict)
    options: dict = dataclasses.field(default_factory=dict)
    inputs: str = "plain"  # Or "padded", or "packed".
    kernels: str = ""  # A pattern of some operator that must run on a GPU.
    waits: bool = False  # The host has to wait for the device during a step.
    attention: str = "sdpa"  # As transformers names it.
    compiled: bool = False  # By torch.compile of the module.

    def build(self, device):
        """The model, and a batch for each step. A GPU's kernels need larger sizes than a test's."""
        hidden, seq = (32, 16) if device.type == "cpu" else (256, 512)
        sizes = {"hidden_size": hidden, "intermediate_size": 2 * hidden, "head_dim": hidden // 4}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 3}
        if self.family in ("mistral", "gemma2"):
            sizes["sliding_window"] = seq // 4
        fields = sizes | {"vocab_size": 2 * hidden, "use_cache": False} | self.config
        torch.manual_seed(0)
        config = hf.AutoConfig.for_model(self.family, **fields)
        model = hf.AutoModelForCausalLM.from_config(config, attn_implementation=self.attention)
        batches = [{"input_ids": torch.randint(2 * hidden, (4, seq))} for _ in range(STEPS)]
        places, lengths = torch.arange(seq), torch.tensor([[seq], [seq // 2], [3], [seq - 1]])
        for batch in batches:
            batch["labels"] = batch["input_ids"]
            if self.inputs == "padded":
                batch["attention_mask"] = (places < lengths).long()
                batch["labels"] = batch["labels"].masked_fill(places >= lengths, -100)
            if self.inputs == "packed":
                batch["position_ids"] = places % lengths
        return model, batches

    def plan(self, model, batch, ranks=1):
        kind = "B200" if self.dtype == "mxfp8" else "H100"
        job = {"cluster": f"{ranks}x{kind}", "dtype": self.dtype, **self.options}
        return sw.evaluate(model, batch, layout=self.layout, **job)

    def lacks(self, device):
        if "fp8" not in self.dtype:
            return None
        if importlib.util.find_spec("torchao") is None:
            return "torchao is not installed"
        needed = (10, 0) if self.dtype == "mxfp8" else (8, 9)
        old = device.type == "cuda" and torch.cuda.get_device_capability(device) < needed
        return f"this GPU has no {self.dtype} products" if old else None

    def __call__(self, device):
        if reason := self.lacks(device):
            return [Row("runs", "skipped", reason)]
        with one_rank(device):
            return list(self._compare(device))

    def _compare(self, device):
        """The plain model's optimizer gets the plan's gradients, so that the two stay alike."""
        model, batches = self.build(device)
        plain = copy.deepcopy(model).to(device)
        if device.type == "cpu" and self.attention == "flex_attention":  # It has no gradient there.
            plain.set_attn_implementation("sdpa")
        self.plan(model, batches[0]).apply(model, device=device)
        run = torch.compile(model) if self.compiled else model
        ours, theirs = (torch.optim.AdamW(x.parameters(), 1e-2, fused=True) for x in (model, plain))
        gradient_errors, update_errors, names = [], [], set()
        for number, batch in enumerate(batches):
            batch = {name: x.to(device) for name, x in batch.items()}
            with contextlib.ExitStack() as watched:
                if number == 1:
                    only_host = [torch.profiler.ProfilerActivity.CPU]
                    profile = watched.enter_context(torch.profiler.profile(activities=only_host))
                if number == 2 and not self.waits:
                    watched.enter_context(_never_waiting(device))
                loss = run(**batch).loss
                loss.backward()
            names |= {event.name for event in profile.events()} if number == 1 else set()
            wanted = plain(**batch).loss
            wanted.backward()
            found, before = whole_gradients(model), whole(plain.named_parameters())
            gradient_errors += [
                _error(found, whole_gradients(plain)),
                _error({0: loss}, {0: wanted}),
            ]
            for name, parameter in plain.named_parameters():
                parameter.grad = found[name]
            sw.clip_grad_norm_(model, 0.5)
            torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
            for optimizer in (ours, theirs):
                optimizer.step()
                optimizer.zero_grad()
            after = [whole(x.named_parameters()) for x in (model, plain)]
            update_errors.append(_error(*({n: x[n] - before[n] for n in x} for x in after)))
            plain.load_state_dict(after[0], strict=False)
        yield within("gradients", max(gradient_errors), TOLERANCES[self.dtype])
        yield within("updates", max(update_errors), UPDATE_TOLERANCE)
        if self.kernels and device.type != "cpu":
            ran = sorted(name for name in names if re.search(self.kernels, name))
            yield judged("kernels", ran, ran[0] if ran else f"none is like {self.kernels}")


def collectives(device):
    """With one rank, each gives its input back. The input is still being computed as it starts."""
    with one_rank(device):
        group, wrong = Group(dist.group.WORLD.group_name, 1), []
        rows = 64 if device.type == "cpu" else 4096
        starts = {
            "all-reduce": group.start_all_reduce,
            "all-gather": group.start_all_gather,
            "reduce-scatter": group.start_reduce_scatter,
            "all-to-all": lambda x: group.start_all_to_all(x, [len(x)], [len(x)]),
        }
        for dtype in (torch.bfloat16, torch.float32, torch.float64, torch.int64, torch.complex64):
            for name, start in starts.items():
                square = torch.randn(rows, rows, device=device)
                x = (square @ square).flatten().to(dtype)
                wanted, wait = x.clone(), start(x)
                del x
                torch.zeros_like(wanted)  # It takes the input's memory, if that is free too soon.
                wrong += [] if torch.equal(wait(), wanted) else [f"{name} of {dtype}"]
        if device.type != "cpu":  # As a pipeline posts them. Gloo cannot send to itself.
            sent, received = torch.randn(rows, device=device), torch.empty(rows, device=device)
            both = [dist.P2POp(dist.isend, sent, 0), dist.P2POp(dist.irecv, received, 0)]
            for work in dist.batch_isend_irecv(both):
                work.wait()
            wrong += [] if torch.equal(sent, received) else ["send"]
        return [judged("results", not wrong, ", ".join(wrong) or f"on {dist.get_backend()}")]


def dropout(device):
    """Whatever runs again must draw the same masks, and the next step must draw others."""
    case, found = Case(config={"attention_dropout": 0.3}), []
    with one_rank(device):
        for level in ("none", "full", "core_attn"):
            model, (batch, *_) = case.build(device)
            own = dataclasses.replace(case, layout=f"recompute={level}")
            own.plan(model, batch).apply(model, device=device)
            torch.manual_seed(0)
            sw.step(model, batch)
            found.append(whole_gradients(model))
        model.zero_grad()
        sw.step(model, batch)
        other = _error(whole_gradients(model), found[0])
    limit = TOLERANCES["bf16"]
    yield within("same masks", max(_error(each, found[0]) for each in found[1:]), limit)
    yield judged("other masks", other > limit, f"the next step's gradients differ by {other:.1e}")


def checkpoint(device):
    """Saved with all state on the host, and resumed with all of it on the device."""

    def start(layout):
        case = Case(layout, "f32")
        model, batches = case.build(device)
        case.plan(model, batches[0]).apply(model, device=device)
        return model, torch.optim.AdamW(model.parameters(), 1e-2, fused=True), batches

    def state_of(model, optimizer):
        return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))

    with one_rank(device), tempfile.TemporaryDirectory() as folder:
        model, optimizer, batches = start("offload=optimizer+parameters")
        sw.step(model, batches[0], optimizer)
        dcp.save(state_of(model, optimizer), checkpoint_id=folder)
        resumed, its_optimizer, _ = start("dp=1")
        dcp.load(state := state_of(resumed, its_optimizer), checkpoint_id=folder)
        loaded = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
        set_state_dict(resumed, its_optimizer, **loaded)
        sw.step(model, batches[1], optimizer)
        sw.step(resumed, batches[1], its_optimizer)
        weights = [whole(x.named_parameters()) for x in (resumed, model)]
        return [within("weights", _error(*weights), TOLERANCES["f32"])]


def kernel_tests(device):
    """Those of the test suite that use the GPU if there is one."""
    tests = {
        "attention": "gpus_kernels or dropout",
        "fused_kernels": "gpu_compiles",
        "float8": "one_rank",
        "compiling": "share",
    }
    if importlib.util.find_spec("torchao") is None:
        del tests["float8"]

    def run(name):
        command = [
            sys.executable,
            "-m",
            "pytest",
            f"tests/python/test_{name}.py",
            "-k",
            tests[name],
        ]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=220)
        if done.returncode:
            print(done.stdout, done.stderr, file=sys.stderr)
        return judged(name, done.returncode == 0, f"pytest exits with {done.returncode}")

    with ThreadPoolExecutor(1 if device.type == "cpu" else len(tests)) as pool:
        return list(pool.map(run, tests))


_experts = functools.partial(Case, family="mixtral", config={"num_local_experts": 4}, waits=True)

EAGER = {
    "nccl": collectives,
    "fp32": Case(dtype="f32", kernels=ANY_FUSED_ATTENTION),
    "bf16": Case(kernels=FUSED_ATTENTION),
    "fp16": Case("micro=2", "f16", kernels=FUSED_ATTENTION, waits=True),
    "window": Case(family="mistral", kernels=ANY_FUSED_ATTENTION),
    "padding": Case(inputs="padded", waits=True),  # The host reads the mask.
    "packing": Case(inputs="packed", waits=True),
    "soft-cap": Case(family="gemma2", dtype="f32", attention="eager"),  # Only that has the cap.
    "experts": _experts("recompute=moe_act", "f32"),  # In bf16, some tokens would change experts.
    "dropout": dropout,
    "micro-batches": Case("micro=1,recompute=full"),
    "per-op": Case("recompute=per-op"),
    "offload-activations": Case("recompute=layernorm,offload=activations"),
    "offload-optimizer": Case("offload=optimizer"),
    "offload-all": Case("micro=2,offload=activations+optimizer+parameters"),
    "bf16-moments": Case(options={"optimizer_state": "bf16"}),
    "checkpoint": checkpoint,
}
COMPILED = {
    "kernel-tests": kernel_tests,
    "compile": Case("compile=1,fused_loss=1", kernels="Compiled"),
    "fp8": Case("recompute=per-op", "fp8", kernels="_scaled_mm"),
    "fp8-rowwise": Case(dtype="fp8-rowwise", kernels="_scaled_mm"),
    "mxfp8": Case(dtype="mxfp8", kernels="_scaled_mm"),
    "flex": Case(family="mistral", inputs="packed", attention="flex_attention", waits=True),
    "torch.compile": Case(compiled=True, kernels="Compiled"),
}
