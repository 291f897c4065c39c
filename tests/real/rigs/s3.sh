#!/usr/bin/env bash
# A real S3 server, MinIO from conda-forge, on a free loopback port, with fresh credentials and one empty bucket.
#
#   env=$(s3.sh up DIR) && eval "$env"    # exports S3_ENDPOINT, S3_ACCESS_KEY, S3_SECRET_KEY and S3_BUCKET
#   s3.sh down DIR
#   s3.sh stop|start DIR                  # an outage: the objects and the port are kept
usage="usage: $0 up|down|stop|start DIR"
# shellcheck source=tests/real/rig.sh
source "$(dirname "$0")/../rig.sh"

# signed METHOD PATH. Older curl does not add the payload header itself.
signed() {
  curl -fs -m 10 -o /dev/null --noproxy '*' --aws-sigv4 aws:amz:us-east-1:s3 -u "$S3_ACCESS_KEY:$S3_SECRET_KEY" \
    -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD' -X "$1" "$S3_ENDPOINT/$2"
}

start() {
  local tools
  tools=$(conda_env minio minio-server)
  # shellcheck source=/dev/null
  source "$dir/env"
  # No update check, no call home, no web console.
  spawn minio env -i HOME="$dir" PATH="$PATH" MINIO_ROOT_USER="$S3_ACCESS_KEY" MINIO_ROOT_PASSWORD="$S3_SECRET_KEY" \
    MINIO_UPDATE=off MINIO_CALLHOME_ENABLE=off MINIO_BROWSER=off \
    "$tools/bin/minio" server --address "${S3_ENDPOINT#http://}" "$dir/data"
  await signed GET ""
}

up() {
  local port
  command -v curl >/dev/null || apt_install curl
  mkdir -p "$dir/data"
  port=$(free_port)
  printf 'export %s=%q\n' S3_ENDPOINT "http://127.0.0.1:$port" S3_ACCESS_KEY rig-access-key \
    S3_SECRET_KEY "$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')" S3_BUCKET test >"$dir/env"
  start
  await signed PUT "$S3_BUCKET"
  cat "$dir/env"
}

case $action in
  up | start) "$action" ;;
  down | stop) halt minio KILL ;;
  *) echo "$usage" >&2; exit 2 ;;
esac
