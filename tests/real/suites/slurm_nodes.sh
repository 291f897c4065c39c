#!/usr/bin/env bash
# Jobs across the two nodes of a real Slurm: MPI, PyTorch and scratch disks, and what fails around them.
# shellcheck source=tests/real/lib.sh
source "$(dirname "$0")/../lib.sh"

rig_up slurm
rig_up mpi-image
use_trainer
use_stand_in_driver
run_pytest slurm_nodes
