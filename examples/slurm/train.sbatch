#!/usr/bin/env bash
# The head of a run as a Slurm job: it holds the trainer and the store, and submits the fleet's jobs itself.
#
#     sbatch examples/slurm/train.sbatch config.toml
#
# Submit it once, with Tidemill's environment active. It requeues itself until the run has finished.
#
#SBATCH --job-name=tidemill-head
#SBATCH --nodes=1
#SBATCH --cpus-per-task=4
#SBATCH --gres=gpu:1
#SBATCH --mem=64G
#SBATCH --time=24:00:00
# About five minutes before the time limit, the run saves a checkpoint, releases its blocks and requeues this job.
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# exec lets the signal reach the run. The run itself starts a step with srun, which gets preemption's warning.
exec tidemill train --set cluster.requeue=true "$@"
