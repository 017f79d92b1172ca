"""What only a large job, or one on GPUs, would show: groups and devices."""

import collections
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from models import Stack, stack_inputs
from ranks import as_fake_rank, close, on_ranks

import shardwright as sw
from shardwright._runtime import world


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_any_rank_of_a_pipeline_can_be_rehearsed(device):
    inputs = stack_inputs()
    plan = sw.evaluate(Stack(4), inputs, cluster="2xH100", layout="pp=2,vpp=2,micro=1")
    for rank in range(2):
        with (
            as_fake_rank(rank, 2),
            mock.patch.object(dist, "batch_isend_irecv", autospec=True) as sent,
        ):
            sent.side_effect = dist.distributed_c10d.batch_isend_irecv
            model = plan.apply(Stack(4), device=device)
            sw.step(model, inputs, torch.optim.AdamW(model.parameters()), max_grad_norm=1)
        kinds = collections.Counter(call.args[0][0].op.__name__ for call in sent.call_args_list)
        if device == "cpu":  # Both ends of every message are batched.
            assert kinds == {"isend": 3 * 4, "irecv": 3 * 4}
        assert model.head.weight.device.type == device


def test_a_rank_makes_only_its_own_groups_and_only_those_in_use():
    model, inputs = Stack(), stack_inputs(batch=64)
    plan = sw.evaluate(model, inputs, cluster="64xH100", layout="pp=2,dp=16,tp=2,micro=2,zero=3")
    with as_fake_rank(5, 64):
        world.join(plan, model, "meta", {})
        for_the_mesh = dist.get_pg_count() - 1
        plan.apply(model, device="meta")
        assert dist.get_pg_count() - 1 - 2 * for_the_mesh <= 1


def test_groups_are_made_after_some_ranks_have_made_their_own():
    model, inputs = Stack(3), stack_inputs()
    plan = sw.evaluate(model, inputs, cluster="3xH100", layout="pp=3,micro=2")

    def on_rank():
        dist.new_group([0])
        return sw.step(plan.apply(model), inputs)

    close(on_ranks(3, on_rank), [model(**inputs)["loss"].detach()] * 3)


@pytest.mark.parametrize(
    ("environment", "current", "index"),
    [
        ({"LOCAL_RANK": "3", "SLURM_LOCALID": "0", "SLURM_NTASKS": "16"}, 0, 3),
        ({"SLURM_LOCALID": "6", "SLURM_NTASKS": "16"}, 0, 6),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "2", "OMPI_COMM_WORLD_SIZE": "16"}, 0, 2),
        ({"SLURM_LOCALID": "0", "SLURM_NTASKS": "2"}, 0, 5),  # Each task started eight ranks.
        ({"SLURM_LOCALID": "6", "SLURM_NTASKS": "16"}, 4, 4),  # The script has chosen.
        ({}, 0, 5),
    ],
)
def test_each_rank_of_a_node_takes_its_own_gpu(environment, current, index):
    cuda = mock.Mock(current_device=lambda: current, device_count=lambda: 8)
    with (
        as_fake_rank(13, 16),
        mock.patch.dict("os.environ", environment, clear=True),
        mock.patch.object(torch, "get_device_module", return_value=cuda),
    ):
        assert world.choose_device("cuda") == torch.device("cuda", index)
    cuda.set_device.assert_called_once_with(torch.device("cuda", index))
