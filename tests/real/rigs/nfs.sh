#!/usr/bin/env bash
# Linux's own NFS server and clients, with their usual caches. They run in User-Mode Linux, a kernel that is an
# ordinary process, so this machine's kernel needs no NFS. It has this machine's files, an empty /run, and no
# network but its loopback.
#
#   nfs.sh run DIR COMMAND...              # runs COMMAND in that kernel, with NFS_RIG (this DIR) exported
#   nfs.sh mount DIR FOLDER OPTION,...     # in there: mounts the export with caches of its own, as another host would
usage="usage: $0 run DIR COMMAND..., or $0 mount DIR FOLDER OPTIONS"
# shellcheck source=tests/real/rig.sh
source "$(dirname "$0")/../rig.sh"
self=$(realpath "$0")
export PATH=$PATH:/usr/sbin

install_server() (
  mkdir -p "$1" && cd "$1" || exit
  flock "$RIG_TOOLS/apt.lock" apt-get -qq update || exit
  # Unpacked, not installed, so that no system service starts.
  apt-get -qq -o APT::Sandbox::User=root download "${@:2}" || exit
  for deb in *.deb; do dpkg -x "$deb" . && rm "$deb" || exit; done
)

run() {
  apt_install user-mode-linux kmod iproute2 libtirpc3 libwrap0 libsqlite3-0 libevent-core-2.1-7
  NFS_RIG=$dir NFS_RIG_SERVER=$(install_once nfs install_server nfs-kernel-server rpcbind)
  export NFS_RIG NFS_RIG_SERVER
  mkdir -p "$dir"/{dpkg,export,modules/lib}
  ln -sfn /usr/lib/uml/modules "$dir/modules/lib/modules"
  {
    echo '#!/bin/bash'
    export -p
    printf 'cd %q && exec %q init %q %s\n' "$PWD" "$self" "$dir" "${*@Q}"
  } >"$dir/init"
  chmod 700 "$dir/init"
  rm -f "$dir/status"
  : >"$dir/kernel.log"
  # It signals its whole process group as it halts, so it gets one of its own.
  spawn kernel linux.uml mem=2G rootfstype=hostfs rw init="$dir/init" uml_dir="$dir/" con=null con0=null,fd:1 quiet
  trap 'halt kernel' EXIT
  trap 'exit 130' INT TERM HUP
  tail --pid $! -n +1 -f "$dir/kernel.log" &
  wait $!
  [[ -s $dir/status ]] && return "$(<"$dir/status")"
}

# Process 1 of the kernel.
init() {
  local status=0
  mount -t proc proc /proc
  trap 'sync; echo o >/proc/sysrq-trigger; sleep 60' EXIT
  mkdir /dev/shm
  ln -s /proc/self/fd /dev/fd
  mount -t sysfs sysfs /sys
  for folder in /dev/shm /run /sys/fs/cgroup "$dir/export"; do mount -t tmpfs tmpfs "$folder"; done
  # slurmd tells the version of cgroups by this, even when it uses none.
  mount --mkdir -t cgroup -o none,name=systemd cgroup /sys/fs/cgroup/systemd
  hostname localhost
  ip link set lo up
  # With no address but 127.0.0.1, the C library resolves no name.
  ip address add 127.0.0.2/8 dev lo
  modprobe --dirname "$dir/modules" --all ipv6 nfsd nfsv3 nfsv4
  mount -t nfsd nfsd /proc/fs/nfsd
  # To the server all mounts here are one client, so it would never take back a file that it had left to one of them.
  echo 0 >/proc/sys/fs/leases-enable
  serve
  "$@" </dev/null 2>&1 | cat || status=$?
  echo "$status" >"$dir/status"
}

serve() {
  local programs=$NFS_RIG_SERVER/usr/sbin
  # The server keeps its tables in /var/lib. Rigs ask dpkg there what is installed.
  mount --bind /var/lib/dpkg "$dir/dpkg" && mount -t tmpfs tmpfs /var/lib
  mount --mkdir --bind "$dir/dpkg" /var/lib/dpkg
  mkdir -p /var/lib/nfs/v4recovery
  touch /var/lib/nfs/{etab,rmtab}
  "$programs/exportfs" -i -o rw,fsid=0,no_root_squash,no_subtree_check,insecure "127.0.0.1:$dir/export"
  # rpcbind runs as a user that only its installation would have made.
  { cat /etc/passwd && echo '_rpc:x:65534:65534::/:/bin/false'; } >/run/passwd
  mount --bind /run/passwd /etc/passwd
  "$NFS_RIG_SERVER/sbin/rpcbind"
  "$programs/rpc.mountd"
  echo 10 >/proc/fs/nfsd/nfsv4gracetime
  "$programs/rpc.nfsd" --host 127.0.0.1 4
}

mount_export() {
  local path=/
  [[ $2 != *vers=3* ]] || path=$dir/export
  mount --mkdir -i -t nfs -o "addr=127.0.0.1,clientaddr=127.0.0.1,mountproto=tcp,nosharecache,$2" "127.0.0.1:$path" "$1"
}

case $action in
  run | init) "$action" "${@:3}" ;;
  mount) mount_export "${3:?$usage}" "${4:?$usage}" ;;
  *) echo "$usage" >&2; exit 2 ;;
esac
