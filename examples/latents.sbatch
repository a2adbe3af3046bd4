#!/bin/bash
# VAE latents as a job array: 16 shares of 8 GPUs, each requeued until it has finished.
# Usage, from the repository's folder: sbatch examples/latents.sbatch --data-path DIR [more flags]
# Leave --overwrite out: a requeued share would start again from nothing.
#SBATCH --job-name=latents
#SBATCH --array=0-15
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" "${PYTHON:-.venv/bin/python}" extract_vae_latents.py \
    --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT" "$@"
status=$?

# 138 is SIGUSR1: the time limit is near. Slurm itself requeues a job that it pre-empts.
if [ "$status" -eq 138 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
