"""torch.save of a sharded model's state loses no shard."""

import copy
import io
import types

import pytest
import torch
import torch.distributed as dist
from models import Stack, stack_inputs
from ranks import close, on_ranks, whole
from torch.distributed.tensor import DTensor

import shardwright as sw
from shardwright._weights import collective


def trained(model, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    model(**stack_inputs())["loss"].backward()
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def test_it_writes_all_of_the_state_or_refuses_before_it_opens_the_file(tmp_path, monkeypatch):
    model, layouts = Stack().double(), ("zero=3", "pp=2,micro=2", "dp=2")
    graph = sw.capture(model, stack_inputs())
    plans = [sw.evaluate(graph, cluster="2xH100", layout=layout) for layout in layouts]

    def resumed(plan, path):
        own = plan.apply(copy.deepcopy(model))
        optimizer = trained(own)
        torch.save({"model": own.state_dict(), "optimizer": optimizer.state_dict()}, path)
        if dist.get_rank() == 0:
            with monkeypatch.context() as patched:
                patched.setattr(collective, "_SECONDS_FOR_FIRST_RANK", 0.05)
                with pytest.raises(sw.BadInputError, match="torch.save .* needs every rank"):
                    torch.save(own.state_dict(), path)
        dist.barrier()
        with pytest.raises(sw.BadInputError, match="overwrite each other's shards"):
            torch.save(types.SimpleNamespace(state=own.state_dict()), path)
        torch.save(own.state_dict(), mine := io.BytesIO())
        close(whole(torch.load(io.BytesIO(mine.getvalue()))), whole(own.state_dict()))
        trained(own, optimizer)
        saved = torch.load(path)
        own.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        trained(own, optimizer)
        assert {type(x["exp_avg"]) for x in optimizer.state.values()} == {DTensor}
        return whole(own.state_dict())

    def on_rank():
        replicated = plans[2].apply(copy.deepcopy(model))
        if dist.get_rank() == 0:
            torch.save(replicated.state_dict(), tmp_path / "replicated")
        return [resumed(plan, tmp_path / str(i)) for i, plan in enumerate(plans[:2])]

    found = on_ranks(2, on_rank)
    close(torch.load(tmp_path / "replicated"), model.state_dict())
    optimizer = trained(model)
    close([torch.load(tmp_path / name)["model"] for name in "01"], [model.state_dict()] * 2)
    trained(model, optimizer)
    close(found, [[model.state_dict()] * 2] * 2)
