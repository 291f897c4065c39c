#!/usr/bin/env bash
# The local executor's contract as a plain process and in real Docker, Podman and Apptainer, and what each confines.
# shellcheck source=tests/real/lib.sh
source "$(dirname "$0")/../lib.sh"

rig_up containers
rig_up podman

# Some servers run as `nobody`, who cannot reach root's home folder.
link_or_copy() { cp -al "$1" "$2" 2>/dev/null || { rm -rf "$2" && cp -a "$1" "$2"; }; }
apptainer=$(conda_env apptainer apptainer=1.4.5)
link_or_copy "$apptainer" "$WORK/apptainer"
link_or_copy "$TAOD_BIN" "$WORK/taod"
export TAOD_BIN=$WORK/taod PATH=$PATH:$WORK/apptainer/bin RIG_SIF=$WORK/busybox.sif
apptainer --silent build "$RIG_SIF" "$RIG_ROOTFS"

run_pytest containers
