#!/usr/bin/env bash
# A real PgBouncer in session mode, with its default settings, before the server of the rig `postgres`.
#
#   env=$(pgbouncer.sh up DIR) && eval "$env"    # points TAOD_TEST_POSTGRES at it
#   pgbouncer.sh down DIR
#   pgbouncer.sh stop|start DIR                  # an outage: the port is kept
usage="usage: $0 up|down|stop|start DIR"
# shellcheck source=tests/real/rig.sh
source "$(dirname "$0")/../rig.sh"

start() {
  local user=()
  # It refuses to run as root.
  ((EUID != 0)) || user=(--user postgres)
  spawn pgbouncer /usr/sbin/pgbouncer "${user[@]}" "$dir/pgbouncer.ini"
  await "$POSTGRES_BIN/pg_isready" -q -d "$(<"$dir/url")"
}

up() {
  local port behind=${TAOD_TEST_POSTGRES##*:}
  apt_install pgbouncer
  mkdir -p "$dir"
  port=$(free_port)
  echo '"postgres" ""' >"$dir/users"
  cat >"$dir/pgbouncer.ini" <<CONF
[databases]
* = host=127.0.0.1 port=${behind%/*}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = $port
unix_socket_dir =
auth_type = trust
auth_file = $dir/users
pool_mode = session
CONF
  echo "postgres://postgres@127.0.0.1:$port/postgres" >"$dir/url"
  start
  printf 'export TAOD_TEST_POSTGRES=%q\n' "$(<"$dir/url")"
}

case $action in
  up | start) "$action" ;;
  down | stop) halt pgbouncer KILL ;;
  *) echo "$usage" >&2; exit 2 ;;
esac
