#!/bin/bash
# Train with one GPU per rank:  sbatch slurm/gpu.sbatch train graph STORE --out RUN
# Flags given to sbatch replace those below. Start as many ranks on a node as it has GPUs.
# With --gpus-per-task, a rank may see only its own GPU, and NCCL then cannot use the links to others.
#SBATCH --job-name=hpctrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=2
#SBATCH --time=01:00:00
#SBATCH --open-mode=append

# module load openmpi cuda
# source .venv/bin/activate

export HPCTRAIN_MAX_REQUEUES=0 # Save before the time limit, and stop. requeue.sbatch continues.

# --mpi=pmix fits Open MPI, and --mpi=pmi2 fits MPICH.
srun --mpi=pmix --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    python -m hpctrain "$@"
