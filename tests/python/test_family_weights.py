"""Every family's checkpoint loads into shards, generates and saves as it does in transformers."""

import family_configs
import torch
from checkout import slow
from ranks import close, on_ranks, whole
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh

from shardwright._runtime import sharding
from shardwright._spmd.groups import Rank
from shardwright._spmd.layout import Layout, Mesh
from shardwright._weights import checkpoints, generation

CPU, MESH = torch.device("cpu"), Mesh(("x",), (2,))


def shard(model, folder, rank):
    """Along each dimension in turn. That needs no plan, whose capture would take far longer."""
    source = sharding.Source(model, folder, 0, CPU)
    layouts = {
        name: Layout.parse(f"S({i % x.dim()})" if x.numel() > 1 else "I", x.shape, MESH)
        for i, (name, x) in enumerate(model.named_parameters())
    }
    dtypes = {name: held.get().dtype for name, held in source.tensors.items()}
    sharding.shard(source, layouts, dtypes, dtypes, dict.fromkeys(layouts, (0,)), rank)


def logits(model):
    if not model.can_generate():
        return ()
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    return model.eval().generate(input_ids=torch.tensor([[5, 6, 7]]), **options).logits


@slow
def test_every_family_loads_generates_and_saves(tmp_path):
    wanted = {}
    for kind in family_configs.SMALL:
        model = family_configs.module_of(family_configs.small(kind), "cpu")
        model.save_pretrained(tmp_path / kind)
        model = type(model).from_pretrained(tmp_path / kind)
        model.save_pretrained(tmp_path / kind / "wanted")
        wanted[kind] = whole([*model.named_parameters(), *model.named_buffers()]), logits(model)

    def on_rank():
        rank, found = Rank(MESH, init_device_mesh("cpu", (2,)), CPU), {}
        for kind in wanted:
            model = family_configs.module_of(family_configs.small(kind))
            shard(model, tmp_path / kind, rank)
            checkpoints.save_model(model, tmp_path / kind / "found")
            tensors = whole([*model.named_parameters(), *model.named_buffers()])
            with torch.no_grad(), generation._whole_weights(model, 0, CPU):
                found[kind] = tensors, logits(model)
        return found

    close(on_ranks(2, on_rank), [wanted] * 2)
    found, wanted = (
        {kind: load_file(tmp_path / kind / each / "model.safetensors") for kind in wanted}
        for each in ("found", "wanted")
    )
    close(found, wanted)
