#!/bin/bash
# Runs search.rhai on 32 ranks: sbatch examples/search.slurm, from a folder that every node shares.
# If the job is pre-empted or runs out of time, the next one goes on from the journal.
#SBATCH --job-name=nnscript
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# Load the MPI that nnscript was built with, as with: module load openmpi
# For GPUs, also ask for --gpus-per-node=4 and pass --device cuda.
srun --mpi=pmix --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    nnscript examples/search.rhai trials=2000
