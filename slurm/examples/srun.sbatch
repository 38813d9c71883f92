#!/bin/bash
# usage: sbatch srun.sbatch CONFIG
# No supervisor: one task for each GPU. It saves before the time limit and requeues, but a failure ends the job.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=4
#SBATCH --mem=400G
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@300

srun --mpi=pmix --cpus-per-task="$SLURM_CPUS_PER_TASK" ballast train "$1"
status=$?
# `ballast stop` brings 75 too, so end this job with scancel.
((status != 75)) || scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
exit $status
