#!/bin/bash
@@directives
# Written by `hvdtrain launch --slurm`.

cd @@folder || exit 2
@@exports
program=(@@program)
program+=(@@clear_once)
restarts=@@restarts

# TERM means that Slurm is ending the job: it is cancelled, or Slurm requeues it itself.
ending=false
trap 'ending=true' TERM
trap 'kill -USR1 "$step"' USR1

while true; do
    @@srun "${program[@]}" &
    step=$!
    # A signal interrupts `wait`, while the ranks are still saving.
    while kill -0 "$step" 2>/dev/null; do wait "$step"; done
    wait "$step"
    status=$?
    if $ending || ((status == 0 || status == 2 || status == 75 || restarts-- == 0)); then break; fi
    echo "hvdtrain: warning: the job failed with status $status. A restart follows." >&2
done

# 75 is a saved stop. Only one that was asked for with the run's STOP file is meant to last.
if ((status == 75)) && ! $ending && [[ ! -e @@obeyed_stop_file ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
