"""Megatron's own parser, checks and training loop, where there is no GPU.

`checked` stands in only for the GPU's generation, and for the presence of Transformer Engine.
"""

import contextlib
import functools
import io
import os
import sys
import types
from unittest import mock

import torch
from megatron.core import utils
from megatron.core.models.common.embeddings import rope_utils
from megatron.core.tensor_parallel import random as generators
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.moe import moe_utils
from megatron.training import argument_utils, arguments
from packaging.version import Version
from torch.overrides import TorchFunctionMode

_PERMUTATIONS = (
    "fused_permute",
    "fused_permute_with_probs",
    "fused_sort_chunks_by_index",
    "fused_sort_chunks_by_index_with_probs",
    "fused_unpermute",
)
# Megatron's own layers, in place of Transformer Engine's and of fused CUDA kernels.
_LOCAL = (
    "--transformer-impl=local",
    "--no-rope-fusion",
    "--no-masked-softmax-fusion",
    "--no-persist-layer-norm",
    "--no-gradient-accumulation-fusion",
    "--use-cpu-initialization",
)
_GENERATIONS = {"V100": 7, "A100": 8, "H100": 9, "GB200": 10}


def _parse(words):
    with mock.patch("sys.argv", words), contextlib.redirect_stdout(io.StringIO()):
        args = arguments.validate_args(arguments.parse_args())
    data = argument_utils.gpt_data_config_from_args(args)
    return args, argument_utils.pretrain_cfg_container_from_args(args, data_cfg=data)


def checked(started, device="H100"):
    """The arguments and the whole configuration, after all of Megatron's checks before a run."""
    ranks = int(started.value("--nnodes")) * int(started.value("--nproc-per-node"))
    major = _GENERATIONS[device]
    optimizers = types.SimpleNamespace(
        FusedAdam=lambda master_weight_dtype, exp_avg_dtype, exp_avg_sq_dtype, use_decoupled_grad: 0
    )
    with (
        mock.patch.dict(os.environ, started.env | {"WORLD_SIZE": str(ranks), "RANK": "0"}),
        mock.patch.object(arguments, "get_device_arch_version", return_value=major),
        mock.patch.object(torch.cuda, "get_device_capability", return_value=(major, 0)),
        mock.patch.object(utils, "_te_version", Version("2.19.0")),
        mock.patch.object(rope_utils, "fused_apply_rotary_pos_emb", object()),
        mock.patch.multiple(moe_utils, **dict.fromkeys(_PERMUTATIONS, object())),
    ):
        args, config = _parse(started.command)
        with mock.patch.dict(sys.modules, {"transformer_engine.pytorch.optimizers": optimizers}):
            config.validate()
            config.finalize()
    return args, config


class _Device(int):
    """The current one's index."""


class _CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        def on_cpu(x):
            is_cuda = isinstance(x, str | torch.device) and str(x).startswith("cuda")
            return "cpu" if is_cuda or isinstance(x, _Device) else x

        if func is torch.device and str(args[0]).startswith("cuda"):
            return func("cpu")
        if func is torch.distributed.all_to_all_single:  # On a GPU, its sizes arrive as arrays.
            kwargs |= {k: x.tolist() for k, x in kwargs.items() if torch.is_tensor(x)}
        if func in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if func is torch.Tensor.type and len(args) == 1:  # The optimizers go by this name.
            return func(*args).replace("torch.", "torch.cuda.")
        return func(*map(on_cpu, args), **{k: on_cpu(x) for k, x in (kwargs or {}).items()})


class _Nothing(contextlib.nullcontext):
    """A stream or an event."""

    def __init__(self, *args, **kwargs):
        super().__init__()

    def __getattr__(self, name):
        return lambda *args, **kwargs: _Nothing()


def pretend_cuda_is_the_cpu():
    """For good, so only in a forked rank."""
    constants = {
        "is_available": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": _Device(),
        "get_device_capability": (9, 0),
        "get_device_properties": types.SimpleNamespace(major=9),
        "memory_stats": {},
    }
    for name in ("allocated", "reserved"):
        constants |= {f"memory_{name}": 0, f"max_memory_{name}": 0}
    for name, value in constants.items():
        setattr(torch.cuda, name, lambda *_, value=value, **__: value)
    for name in ("Stream", "Event", "stream", "current_stream", "synchronize", "empty_cache"):
        setattr(torch.cuda, name, _Nothing)
    torch.cuda.manual_seed = torch.default_generator.manual_seed
    torch.cuda.get_rng_state = generators._get_cuda_rng_state = lambda **_: torch.get_rng_state()
    generators._set_cuda_rng_state = lambda state, **_: torch.set_rng_state(state)
    torch.Tensor.record_stream = _Nothing
    torch.accelerator.current_accelerator = lambda *_, **__: None
    # Latent attention passes these to Transformer Engine. The tests' heads have one size.
    attend = DotProductAttention.__init__
    DotProductAttention.__init__ = lambda *x, k_channels=0, v_channels=0, **y: attend(*x, **y)
    multi_latent_attention.QuantizedTensor = _Nothing
    torch.compiler.set_stance("force_eager")
    _CudaIsCpu().__enter__()


def on_cpu(started, *more):
    """As `checked`, for a rank that pretends."""
    os.environ.update({k: x for k, x in started.env.items() if k.startswith("CUDA_")})
    return _parse([*started.command, *_LOCAL, *more])


def pretrain(started):
    """Runs the launch through Megatron's `pretrain`, and returns what it printed.

    The wheel lacks pretrain_gpt.py, so these few lines stand for it.
    """
    from megatron.core.enums import ModelType
    from megatron.training import global_vars, initialize, losses, training
    from megatron.training.datasets import providers

    pretend_cuda_is_the_cpu()
    args, config = on_cpu(started, "--num-workers=0", "--distributed-backend=gloo")
    global_vars.set_args(args)
    global_vars.set_run_config(config)

    def datasets(sizes, vp_stage=None):
        return providers.build_gpt_datasets(sizes, vp_stage, built_on_rank=lambda **_: True)

    def forward(batches, model):
        batch = next(batches)
        output = model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"])
        return output, functools.partial(losses.build_loss_func(config), batch["loss_mask"])

    datasets.is_distributed = True
    initialize._compile_dependencies = _Nothing  # The wheel has them compiled.
    training.set_jit_fusion_options = training.warmup_training_kernels = _Nothing
    sys.stdout = io.StringIO()
    training.pretrain(config, datasets, ModelType.encoder_or_decoder, forward)
    return sys.stdout.getvalue()
