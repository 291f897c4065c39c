# shellcheck shell=bash disable=SC2154
# Background programs of a rig, by name. The rig sets `dir`, where their logs and pid files go.

# await COMMAND ARG...: waits until it succeeds.
await() {
  local deadline=$((SECONDS + 120))
  until "$@"; do
    ((SECONDS < deadline)) || { echo "gave up waiting for: $*; the logs are in $dir" >&2; return 1; }
    sleep 0.1
  done
}

# Pids are reused, so one counts only while its command line names this rig.
is_up() { [[ -s $dir/$1.pid ]] && grep -qsaF "$dir/" "/proc/$(<"$dir/$1.pid")/cmdline"; }
is_down() { ! is_up "$1"; }

# spawn NAME COMMAND ARG...: unless it runs already.
spawn() {
  is_down "$1" || return 0
  setsid "${@:2}" </dev/null >>"$dir/$1.log" 2>&1 &
  echo $! >"$dir/$1.pid"
}

# halt NAME [SIGNAL]
halt() {
  is_down "$1" || kill -s "${2:-TERM}" "$(<"$dir/$1.pid")"
  await is_down "$1"
}
