#!/usr/bin/env bash
# The dashboard in headless Chromium. With SCREENSHOTS set to a folder, every page is saved there.
# shellcheck source=tests/real/lib.sh
source "$(dirname "$0")/../lib.sh"

command -v chromium >/dev/null || apt_install chromium fonts-dejavu-core
pytest_packages=(playwright==1.66.1)
run_pytest browser
