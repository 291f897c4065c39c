#!/usr/bin/env bash
# The bundled trainer, really training on the CPU: the example script, the notebook, several ranks and bad input.
# shellcheck source=tests/real/lib.sh
source "$(dirname "$0")/../lib.sh"

use_trainer
pytest_packages=(onnxruntime ipykernel matplotlib nbclient==0.11.0)
run_pytest trainer
