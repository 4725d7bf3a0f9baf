#!/usr/bin/env bash
# A run on all the nodes of one Slurm job. Its ranks fill the GPUs from the first node on, and its engines take the rest.
#
#     sbatch --nodes=2 examples/slurm/nodes.sbatch config.toml --set train.ranks=8 --set engine.replicas=8
#
# Submit it with Tidemill's environment active. The nodes must share that environment, the model's folder and the run's.
# The job requeues itself until the run has finished.
#
#SBATCH --job-name=tidemill
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --gres=gpu:8
# All of each node's memory.
#SBATCH --mem=0
#SBATCH --time=24:00:00
# About ten minutes before the time limit, the run saves a checkpoint and requeues this job.
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

# exec lets the signal reach the run, and gives the job the run's exit status. The run itself starts the steps with srun
# that hold the other nodes and get preemption's warning.
exec tidemill train --set cluster.requeue=true "$@" --set cluster.address=slurm
