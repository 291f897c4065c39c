#!/usr/bin/env bash
# The example notebook, executed as it is, with real training on the CPU.
# shellcheck source=tests/real/lib.sh
source "$(dirname "$0")/../lib.sh"

use_trainer
use_client wheel
use_client git
pytest_packages=(ipykernel matplotlib nbclient==0.11.0)
run_pytest notebook
