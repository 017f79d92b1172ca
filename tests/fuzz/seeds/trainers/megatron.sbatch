#SBATCH --nodes=2
#SBATCH --gres=gpu:4
: "${TP:=2}"
WORLD=$((SLURM_NNODES * 4))
ARGS=(--tensor-model-parallel-size "$TP" --sequence-parallel  # --fp16
  --micro-batch-size=1 --global-batch-size $(expr $WORLD \* 2) --bf16)
case ${1:-small} in
  s*) ARGS+=(--pipeline-model-parallel-size 2 --pipeline-model-parallel-layout 'Et*1|(t)*1L') ;;
  *) exit 1 ;;
esac
[[ -n $KEY && -f x ]] && ARGS+=(--wandb-project "$KEY")
for each in overlap-grad-reduce use-distributed-optimizer; do MORE="$MORE --$each"; done
launch() { srun bash -c "torchrun --nproc_per_node 4 --nnodes $SLURM_NNODES a.py \"\$@\"" sh "$@"; }
cat <<EOF >ds.json
{"train_batch_size": `echo 16`}
EOF
launch "${ARGS[@]}" ${MORE#x} 2>&1 | tee log
