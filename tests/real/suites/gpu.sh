#!/usr/bin/env bash
# on-request
# This machine's real GPUs: the doctor's checks, and the bundled trainer on one GPU and on all of them.
# TAOD_PYTHON names an interpreter that has the trainer's packages, where they cannot be installed.
# shellcheck source=tests/real/lib.sh
source "$(dirname "$0")/../lib.sh"

if ! nvidia-smi -L; then
  echo "this suite needs an NVIDIA GPU and its driver" >&2
  exit 1
fi
run_pytest gpu
