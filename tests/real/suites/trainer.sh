#!/usr/bin/env bash
# The bundled trainer, really training on the CPU: its set-up, the example script on the oldest and the newest PyTorch
# that it installs, several ranks, resuming and bad input. Also the doctor's trainings.
# shellcheck source=tests/real/lib.sh
source "$(dirname "$0")/../lib.sh"

use_trainer
use_stand_in_driver
use_client
OLDEST_TRAINER_PYTHON=$(trainer_python cu126)
OLD_PYTHON=$(conda_env python-3.6 python=3.6)/bin/python
export OLDEST_TRAINER_PYTHON OLD_PYTHON ORT_DISABLE_TELEMETRY=1
pytest_packages=(onnxruntime==1.32.0 trustme==1.2.1)
run_pytest trainer "$REAL/test_trainer_setup.py" "$REAL/test_doctor.py"
