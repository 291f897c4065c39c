#!/usr/bin/env bash
# Podman from Debian's packages, with all its state in DIR and the image localhost/busybox:1. Needs root, and the
# `containers` rig's RIG_ROOTFS. It makes no network: run containers with `--network none`.
#
#   env=$(podman.sh up DIR) && eval "$env"   # exports CONTAINERS_CONF and CONTAINERS_STORAGE_CONF
#   podman.sh down DIR
usage="usage: $0 up|down DIR"
# shellcheck source=tests/real/rig.sh
source "$(dirname "$0")/../rig.sh"
export CONTAINERS_CONF=$dir/containers.conf CONTAINERS_STORAGE_CONF=$dir/storage.conf

up() {
  apt_install podman runc catatonit
  mkdir -p "$dir"
  cat >"$CONTAINERS_STORAGE_CONF" <<CONF
[storage]
driver = "vfs"
graphroot = "$dir/data"
runroot = "$dir/run"
CONF
  # These also work where there is no systemd, and where root may not raise its limits.
  cat >"$CONTAINERS_CONF" <<CONF
[containers]
default_ulimits = []
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
runtime = "runc"
tmp_dir = "$dir/tmp"
CONF
  tar -C "$RIG_ROOTFS" -c . | podman import -q - localhost/busybox:1 >/dev/null
  printf 'export %s=%q\n' CONTAINERS_CONF "$CONTAINERS_CONF" CONTAINERS_STORAGE_CONF "$CONTAINERS_STORAGE_CONF"
}

down() { [[ ! -d $dir/data ]] || podman rm --all --force --time 0 >/dev/null; }

case $action in
  up | down) "$action" ;;
  *) echo "$usage" >&2; exit 2 ;;
esac
