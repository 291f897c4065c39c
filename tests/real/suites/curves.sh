#!/usr/bin/env bash
# Curves from what the real torch.utils.tensorboard and tensorboardX write.
# shellcheck source=tests/real/lib.sh
source "$(dirname "$0")/../lib.sh"

use_trainer
WRITERS=$(python_env tensorboard tensorboard==2.22.0 tensorboardX==2.6.5)
export WRITERS
run_pytest curves
