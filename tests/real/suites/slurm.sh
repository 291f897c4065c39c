#!/usr/bin/env bash
# The executor contract on a real Slurm, as a plain process and in Apptainer; submission, queries and the doctor.
# shellcheck source=tests/real/lib.sh
source "$(dirname "$0")/../lib.sh"

# Slurm forgets ended jobs at once, so nothing here can lean on its memory.
export SLURM_RIG_MIN_JOB_AGE=2
rig_up slurm
rig_up mpi-image
rig_up pytorch
run_pytest slurm
