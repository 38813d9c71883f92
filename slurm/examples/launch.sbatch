#!/bin/bash
# usage: sbatch launch.sbatch CONFIG
# A supervised job: it outlives ranks and nodes, and requeues itself before its time limit.
#SBATCH --nodes=2-4
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=32
#SBATCH --mem=400G
#SBATCH --time=12:00:00
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300

# Without exec, the signal would end this shell and not reach Ballast.
exec ballast launch "$1"
