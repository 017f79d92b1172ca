"""A transformers Llama under PyTorch's own FSDP2, tensor parallelism and pipelining.

Each function shards the model in place, and returns one forward and backward pass over a global
batch in so many micro-batches. That returns this rank's part of the loss; the parts add up to it.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional as F  # noqa: N812

Passes = Callable[[Tensor], Tensor]


def _loss(logits: Tensor, ids: Tensor) -> Tensor:
    labels = F.pad(ids[:, 1:], (0, 1), value=-100)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def _accumulate(loss_of: Callable[[Tensor], Tensor], ids: Tensor, micro_batches: int) -> Tensor:
    total = torch.zeros(())
    for part in ids.chunk(micro_batches):
        loss = loss_of(part) / micro_batches
        loss.backward()
        total += getattr(loss, "_local_tensor", loss).detach()
    return total / dist.get_world_size()


def fsdp2(model: Any, micro_batches: int) -> Passes:
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)

    def passes(ids: Tensor) -> Tensor:
        rows = ids.chunk(mesh.size())[dist.get_rank()]
        return _accumulate(lambda x: model(input_ids=x, labels=x).loss, rows, micro_batches)

    return passes


def tensor_parallel(model: Any, micro_batches: int) -> Passes:
    """As in PyTorch's tutorial, with the vocabulary split too."""
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor import parallel as tp

    styles: dict[str, tp.ParallelStyle] = {
        "model.embed_tokens": tp.RowwiseParallel(input_layouts=Replicate()),
        "lm_head": tp.ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
    }
    for name in ("self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj"):
        styles[f"model.layers.*.{name}"] = tp.ColwiseParallel()
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        styles[f"model.layers.*.{name}"] = tp.RowwiseParallel()
    tp.parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), styles)

    def passes(ids: Tensor) -> Tensor:
        with tp.loss_parallel():
            return _accumulate(lambda x: _loss(model(input_ids=x).logits, x), ids, micro_batches)

    return passes


class _Stage(nn.Module):
    def __init__(self, model: Any, first: bool, last: bool) -> None:
        super().__init__()
        if not first:
            model.model.embed_tokens = None
        if not last:
            model.model.norm, model.lm_head = nn.Identity(), nn.Identity()
        self.model, self.given = model, "input_ids" if first else "inputs_embeds"

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.model.lm_head(self.model.model(**{self.given: x})[0])
        return result


def pipeline(model: Any, micro_batches: int) -> Passes:
    """1F1B, with as many layers on each rank."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank, ranks = dist.get_rank(), dist.get_world_size()
    each, last = len(model.model.layers) // ranks, rank + 1 == ranks
    model.model.layers = model.model.layers[rank * each : (rank + 1) * each]
    stage = PipelineStage(_Stage(model, rank == 0, last), rank, ranks, torch.device("cpu"))
    schedule = Schedule1F1B(stage, micro_batches, loss_fn=_loss)

    def passes(ids: Tensor) -> Tensor:
        losses: list[Tensor] = []
        given = [ids] if rank == 0 else []
        schedule.step(*given, target=ids if last else None, losses=losses, return_outputs=False)
        return torch.stack(losses).detach().mean() if last else torch.zeros(())

    return passes
