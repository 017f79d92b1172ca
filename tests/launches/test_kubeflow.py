"""A job is a TrainJob of Kubeflow Trainer's own API."""

import yaml
from family_configs import small
from kubeflow_trainer_api.models import TrainerV1alpha1TrainJob
from launching import evaluated, export, start
from torch.distributed.run import parse_args


def test_every_key_of_a_job_is_known_and_torchrun_takes_its_command(tmp_path):
    plan = evaluated(tmp_path, small("llama"), "2x4xH100", "tp=2", "--batch 8 --seq 32")
    text = export(plan, "megatron", "--launcher=kubeflow", "--image=mine:1")
    fields = yaml.safe_load(text)
    job = TrainerV1alpha1TrainJob.from_dict(fields)
    assert job.to_dict() == fields  # It drops a key that it does not know.
    trainer = job.spec.trainer
    assert (trainer.image, trainer.num_nodes, trainer.num_proc_per_node) == ("mine:1", 2, 4)
    started = start(text, "kubeflow", tmp_path, node=1)
    args = parse_args(started.argv)
    assert (args.nnodes, args.nproc_per_node, args.node_rank) == ("2", "4", 1)
    assert [args.training_script, *args.training_script_args] == started.command
