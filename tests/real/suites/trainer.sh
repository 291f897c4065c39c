#!/usr/bin/env bash
# The bundled trainer, really training on the CPU: the example script, several ranks, resuming and bad input.
# shellcheck source=tests/real/lib.sh
source "$(dirname "$0")/../lib.sh"

use_trainer
export ORT_DISABLE_TELEMETRY=1
pytest_packages=(onnxruntime==1.32.0)
run_pytest trainer "$REAL/test_trainer_setup.py"
