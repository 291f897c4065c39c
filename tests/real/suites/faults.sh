#!/usr/bin/env bash
# A full disk, too many open files, deleted folders and a clock that jumps.
# shellcheck source=tests/real/lib.sh
source "$(dirname "$0")/../lib.sh"

apt_install libfaketime
FAKETIME_LIBRARY=$(dpkg-query -L libfaketime | grep '/libfaketimeMT\.so\.1$')
export FAKETIME_LIBRARY
# The small disks are mounted in the rig, and go with it.
rig_up loopback
read -ra pytest_prefix <<<"$LOOPBACK_EXEC"
run_pytest faults
