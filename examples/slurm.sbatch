#!/bin/bash
# NOT RUN ON A CLUSTER. The detection of Slurm is tested with stand-in variables only.
#
# One task for each GPU. A requeued job runs the same command, which goes on in --out.
#SBATCH --job-name=bert
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=4:00:00
#SBATCH --signal=TERM@180
#SBATCH --requeue
#SBATCH --open-mode=append

srun meshloom train bert-pretrain --size large --data "$STORE" --out "$OUT" --mesh data=2,fsdp=8
status=$?

# 75 says that a signal stopped the run, and that it saved a checkpoint.
if [ "$status" -eq 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
