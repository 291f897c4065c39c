#!/usr/bin/env bash
# The environment of a command's `requirements`, made by the real uv and pip, on old Pythons too.
# shellcheck source=tests/real/lib.sh
source "$(dirname "$0")/../lib.sh"

use_stand_in_driver
OLD_PYTHON=$(conda_env python-3.6 python=3.6)/bin/python
IMAGE_PYTHON=$(conda_env python-3.8 python=3.8)/bin/python
export OLD_PYTHON IMAGE_PYTHON
pytest_packages=(trustme==1.2.1)
run_pytest requirements
