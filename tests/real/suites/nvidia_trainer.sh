#!/usr/bin/env bash
# on-request
# NVIDIA's own classification_pyt of TAO 6.26.3, launched by the server, on the CPU. It installs about 3 GB.
# shellcheck source=tests/real/lib.sh
source "$(dirname "$0")/../lib.sh"

rig_up nvidia-trainer
run_pytest nvidia_trainer
