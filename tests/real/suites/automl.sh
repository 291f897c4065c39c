#!/usr/bin/env bash
# A search that really trains on the CPU, is cut by kill -9, and ends with a model that evaluation confirms.
# shellcheck source=tests/real/lib.sh
source "$(dirname "$0")/../lib.sh"

use_trainer
run_pytest automl
