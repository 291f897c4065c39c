#!/usr/bin/env bash
# Apptainer, and an image that holds the stand-in for a TensorFlow network. It is tiny because it has nothing else:
# its shell and Open MPI are this machine's, through the binds in RIG_MPI_BINDS.
#
#   env=$(mpi-image.sh up DIR) && eval "$env"    # exports RIG_APPTAINER_BIN, RIG_MPI_{ROOTFS,SIF,BINDS}
#   mpi-image.sh down DIR
usage="usage: $0 up|down DIR"
# shellcheck source=tests/real/rig.sh
source "$(dirname "$0")/../rig.sh"
here=$(dirname "$0")

up() {
  local apptainer root=$dir/rootfs folder
  apt_install openmpi-bin libopenmpi-dev
  apptainer=$(conda_env apptainer apptainer=1.4.5)/bin
  mkdir -p "$root"/{.singularity.d/env,dev,etc,proc,sbin,sys,tmp,usr}
  for folder in bin lib lib64; do ln -sfn "usr/$folder" "$root/$folder"; done
  echo 'root:x:0:0::/root:/bin/sh' >"$root/etc/passwd"
  echo 'root:x:0:' >"$root/etc/group"
  # A start-up file as NVIDIA's images have, named as Apptainer names a Docker image's variables.
  # shellcheck disable=SC2016
  echo 'export BASH_ENV="${BASH_ENV:-/etc/start-up}"' >"$root/.singularity.d/env/10-docker2singularity.sh"
  # shellcheck disable=SC2016
  echo '[[ ! ${SHOW_START_UP-} ]] || echo "started up"' >"$root/etc/start-up"
  cp "$here/../../stand-ins/mpi/yolo_v4" "$root/sbin/"
  mpicc -o "$root/sbin/all_reduce" "$here/../../stand-ins/mpi/all_reduce.c"
  PATH=$PATH:$apptainer apptainer --silent build --force "$dir/mpi.sif" "$root" >&2
  printf 'export %s=%q\n' RIG_APPTAINER_BIN "$apptainer" RIG_MPI_ROOTFS "$root" RIG_MPI_SIF "$dir/mpi.sif" \
    RIG_MPI_BINDS /usr,/etc/alternatives,/etc/openmpi
}

case $action in
  up) up ;;
  down) ;;
  *) echo "$usage" >&2; exit 2 ;;
esac
