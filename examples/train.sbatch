#!/usr/bin/env bash
# A run on two hosts that outlasts its time limit: sbatch examples/train.sbatch --model ... --data ... --output ...
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -u

# Five minutes before the limit, the ranks get SIGTERM. They save, and the job goes back in the queue.
out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID.0"' USR1

srun zerotrain train --save-steps 500 --keep-last 2 --resume auto "$@" &
wait $!
status=$?
if $out_of_time; then
  wait $!
  status=$?
  ((status == 0)) || scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
