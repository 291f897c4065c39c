#!/usr/bin/env bash
# A private Docker engine from Debian's packages, with the image rig/busybox:1. Needs root.
#
#   env=$(containers.sh up DIR) && eval "$env"   # exports DOCKER_HOST, DOCKER_CONFIG, RIG_ROOTFS (the image's files)
#                                                # and CONTAINERS_RIG (this DIR)
#   containers.sh down DIR
#   containers.sh stop|start DIR                 # the engine alone; its containers run on
#
# With SQUASHED=yes the engine lacks root's right to enter every folder, as on NFS with root_squash.
# It makes no bridge and no firewall rule, so a container has only its own loopback. Keep DIR short: it holds sockets.
usage="usage: $0 up|down|stop|start DIR"
# shellcheck source=tests/real/rig.sh
source "$(dirname "$0")/../rig.sh"
export DOCKER_HOST=unix://$dir/docker.sock DOCKER_CONFIG=$dir/client PATH=$PATH:/usr/sbin
unset DOCKER_CONTEXT DOCKER_TLS_VERIFY

answers() { docker version >/dev/null 2>&1; }

start_engine() {
  local limit=()
  if [[ ${SQUASHED:-} ]]; then
    limit=(setpriv '--bounding-set=-dac_override,-dac_read_search')
    # Docker would make this with mode 0600, and then be unable to enter it.
    mkdir -p "$dir/run/libnetwork"
  fi
  spawn dockerd "${limit[@]}" dockerd --config-file "$dir/daemon.json" --host "$DOCKER_HOST" --group nogroup \
    --containerd "$dir/containerd.sock" --data-root "$dir/data" --exec-root "$dir/run" --pidfile "$dir/engine.lock" \
    --live-restore --bridge none --iptables=false --ip-forward=false --ip-masq=false
  await answers
}

make_image() {
  local applet
  mkdir -p "$dir"/rootfs/{bin,dev,etc,proc,sys}
  install -d -m 1777 "$dir/rootfs/tmp"
  cp /bin/busybox "$dir/rootfs/bin/"
  for applet in $(/bin/busybox --list); do
    [[ -e $dir/rootfs/bin/$applet ]] || ln -s busybox "$dir/rootfs/bin/$applet"
  done
  echo root:x:0:0::/:/bin/sh >"$dir/rootfs/etc/passwd"
  echo root:x:0: >"$dir/rootfs/etc/group"
  tar -C "$dir/rootfs" -c . | docker import - rig/busybox:1 >/dev/null
}

up() {
  apt_install docker.io busybox-static
  mkdir -p "$DOCKER_CONFIG"
  echo {} >"$DOCKER_CONFIG/config.json"
  # Without a containerd of its own, dockerd would use the machine's.
  cat >"$dir/containerd.toml" <<CONF
version = 2
root = "$dir/containerd-data"
state = "$dir/containerd-run"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
grpc.address = "$dir/containerd.sock"
CONF
  echo "{\"deprecated-key-path\": \"$dir/key.json\"}" >"$dir/daemon.json"
  spawn containerd containerd --config "$dir/containerd.toml"
  await test -S "$dir/containerd.sock"
  start_engine
  make_image
  printf 'export %s=%q\n' DOCKER_HOST "$DOCKER_HOST" DOCKER_CONFIG "$DOCKER_CONFIG" RIG_ROOTFS "$dir/rootfs" \
    CONTAINERS_RIG "$dir"
}

down() {
  if is_up containerd; then
    start_engine && docker ps -aq | xargs -r docker rm -f >/dev/null || echo "containers may be left in $dir" >&2
  fi
  halt dockerd
  halt containerd
  findmnt -rno TARGET | { grep "^$dir/" || true; } | sort -r | xargs -r umount
}

case $action in
  up | down) "$action" ;;
  start) start_engine ;;
  stop) halt dockerd ;;
  *) echo "$usage" >&2; exit 2 ;;
esac
