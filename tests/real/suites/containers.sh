#!/usr/bin/env bash
# The local executor's contract as a plain process and in real Docker, Podman and Apptainer, and what each confines.
# shellcheck source=tests/real/lib.sh
source "$(dirname "$0")/../lib.sh"

apt_install bash-static
rig_up containers
rig_up podman
rig_up pytorch

# Some servers run as `nobody`, who cannot reach root's home folder.
apptainer=$(conda_env apptainer apptainer=1.4.5)
link_or_copy "$apptainer" "$WORK/apptainer"
link_or_copy "$TAOD_BIN" "$WORK/taod"
export TAOD_BIN=$WORK/taod PATH=$PATH:$WORK/apptainer/bin RIG_SIF=$WORK/busybox.sif
apptainer --silent build "$RIG_SIF" "$RIG_ROOTFS"
IMAGE_CONDA=$(conda_env python-3.8 python=3.8)
export IMAGE_CONDA

run_pytest containers
