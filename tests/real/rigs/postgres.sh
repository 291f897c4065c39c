#!/usr/bin/env bash
# A real PostgreSQL server on a free loopback port, from Debian's package.
#
#   env=$(postgres.sh up DIR) && eval "$env"    # exports TAOD_TEST_POSTGRES and POSTGRES_BIN
#   postgres.sh down DIR
#   postgres.sh stop|start DIR                  # an outage: the data and the port are kept
usage="usage: $0 up|down|stop|start DIR"
# shellcheck source=tests/real/rig.sh
source "$(dirname "$0")/../rig.sh"

programs() { printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -1; }

# PostgreSQL refuses to run as root.
postgres_program() (
  cd "$dir"
  owner=()
  ((EUID != 0)) || owner=(setpriv --reuid postgres --regid postgres --clear-groups)
  "${owner[@]}" "$(programs)/$1" "${@:2}" >/dev/null
)

start() { postgres_program pg_ctl -D data -l postgres.log -w -t 120 start; }

stop() { [[ ! -e $dir/data/postmaster.pid ]] || postgres_program pg_ctl -D data -m immediate -w stop; }

up() {
  local port
  [[ -x $(programs)/initdb ]] || apt_install postgresql
  mkdir -p "$dir"
  ((EUID != 0)) || chown postgres "$dir"
  postgres_program initdb -D data -U postgres --auth trust --encoding UTF8 --locale C.UTF-8 --no-sync
  port=$(free_port)
  cat >>"$dir/data/postgresql.conf" <<CONF
listen_addresses = '127.0.0.1'
port = $port
unix_socket_directories = ''
max_connections = 400
fsync = off
CONF
  start
  printf 'export %s=%q\n' TAOD_TEST_POSTGRES "postgres://postgres@127.0.0.1:$port/postgres" POSTGRES_BIN "$(programs)"
}

case $action in
  up | start | stop) "$action" ;;
  down) stop ;;
  *) echo "$usage" >&2; exit 2 ;;
esac
