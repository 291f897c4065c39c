#!/usr/bin/env bash
# A network with nothing but loopback, and mounts that nobody else sees. What runs there can reach only itself.
#
#   env=$(loopback.sh up DIR) && eval "$env"    # exports LOOPBACK_EXEC, a prefix for commands
#   loopback.sh down DIR
usage="usage: $0 up|down DIR"
# shellcheck source=tests/real/rig.sh
source "$(dirname "$0")/../rig.sh"

up() {
  local holder
  apt_install iproute2
  mkdir -p "$dir"
  # shellcheck disable=SC2016 # the inner shell expands it
  holder=$(unshare --net --mount sh -ec 'ip link set lo up; setsid sleep infinity >/dev/null 2>&1 & echo $!')
  echo "$holder" >"$dir/pid"
  printf 'export LOOPBACK_EXEC=%q\n' "nsenter --target $holder --net --mount"
}

case $action in
  up) up ;;
  down) [[ ! -e $dir/pid ]] || kill "$(<"$dir/pid")" ;;
  *) echo "$usage" >&2; exit 2 ;;
esac
