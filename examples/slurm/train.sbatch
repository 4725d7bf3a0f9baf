#!/usr/bin/env bash
# The head of a run as a Slurm job: it holds the trainer and the store, and submits the fleet's jobs itself.
#
#     sbatch examples/slurm/train.sbatch config.toml
#
# Submit it with Tidemill's environment active. The same command resumes the run.
#
#SBATCH --job-name=tidemill-head
#SBATCH --nodes=1
#SBATCH --cpus-per-task=4
#SBATCH --gres=gpu:1
#SBATCH --mem=64G
#SBATCH --time=24:00:00
# Five minutes before the time limit, the run saves a checkpoint, releases its blocks and stops.
#SBATCH --signal=B:TERM@300

# exec lets the signal reach the run.
exec tidemill train "$@"
