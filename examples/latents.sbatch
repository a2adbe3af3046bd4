#!/bin/bash
# VAE latents as a job array: 16 jobs of 8 GPUs, each requeued until it has finished.
# Usage, from the repository's folder: sbatch examples/latents.sbatch --data-path DIR [more flags]
# To run one job again: sbatch --array=3 ...
# For another number of jobs, change both the count and the array: SHARES=4 sbatch --array=0-3 ...
# Leave --overwrite out: a requeued job would start again from nothing.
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
    --shard "$SLURM_ARRAY_TASK_ID/${SHARES:-16}" "$@"
status=$?

# 138 is SIGUSR1: the time limit is near. Slurm itself requeues a job that it pre-empts.
if [ "$status" -eq 138 ]; then
    # Not SLURM_JOB_ID: in one task that is the array's own id, which stands for every task.
    scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
fi
exit "$status"
