distributed_type: DEEPSPEED
mixed_precision: &type bf16
num_processes: 8
deepspeed_config: {zero_stage: 2, train_micro_batch_size_per_gpu: 1, gradient_accumulation_steps: 2}
parallelism_config:
  parallelism_config_dp_shard_size: 8
