"""torch.save of a sharded model's state loses no shard."""

import copy
import io
import types
from concurrent.futures import ThreadPoolExecutor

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


def test_it_refuses_what_it_would_lose_and_harms_no_other_file(tmp_path):
    model = Stack()
    plan = sw.evaluate(model, stack_inputs(), cluster="2xH100", layout="zero=3")
    path, link, other = (tmp_path / name for name in ("state", "link", ".unfinished"))
    link.symlink_to(path)
    other.mkdir()  # As while another job saves a model there.

    def on_rank():
        state, rank = plan.apply(model).state_dict(), dist.get_rank()
        beside = {"model": state, "args": types.SimpleNamespace(class_weights=torch.ones(3))}
        for saved, file, message in (
            (beside, path, "a SimpleNamespace holds tensors"),
            ([*[torch.ones(1)] * rank, state], path, "saving different tensors"),
            (state, other, "not a regular file"),
        ):
            with pytest.raises(sw.BadInputError, match=message):
                torch.save(saved, file)
        with ThreadPoolExecutor(1) as pool:
            with pytest.raises(sw.BadInputError, match="in the thread that applied"):
                pool.submit(torch.save, state, path).result()
            saving = pool.submit(torch.save, state, tmp_path / str(rank))
            if rank == 0:  # The other's collective then comes first.
                saving.result()
            dist.barrier()
            saving.result()
        assert not path.exists()
        torch.save(state, link)

    on_ranks(2, on_rank)
    assert link.is_symlink()
    assert other.is_dir()
    close(torch.load(path), model.state_dict())
