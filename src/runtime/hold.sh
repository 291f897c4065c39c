# shellcheck shell=sh disable=SC2034,SC2154,SC3013
# A container ends with its first process. So that is this shell, which stays while the others save their work.

# By mount namespace, since a container may see the host's processes. Older ones are the runtime's own.
list_members() {
  members=''
  inspect $$
  first_born=$born
  for folder in /proc/[0-9]*; do
    pid=${folder#/proc/}
    if [ "$folder/ns/mnt" -ef /proc/$$/ns/mnt ] && inspect "$pid" && [ "$born" -ge "$first_born" ]; then
      is_among "$pid" "1 $$ $PPID $taod_helpers" || is_among "$parent" "$taod_helpers" || members="$members $pid"
    fi
  done
}

nap() { sleep 0.1; }

stop() {
  trap '' TERM
  was_asked=yes
  ! inspect "$program" || signalled=signalled
  stop_in_turn
}

# Runs the caller's `launch ARG...`, which ends in `become`. Sets `code`, and `signalled` if TERM came while the
# program ran. `taod_helpers` are the caller's own processes. A plain name set before the launch could be the image's.
hold() {
  taod_term='' taod_env=$(command -v env) taod_bash=$(command -v bash)
  trap 'taod_term=yes' TERM
  launch "$@" &
  program=$! was_asked='' signalled=''
  trap stop TERM
  [ -z "$taod_term" ] || stop
  wait "$program"
  code=$?
  if [ "$was_asked" ]; then
    # The signal cut the first wait short, unless the program had just ended.
    wait "$program"
    again=$?
    [ "$again" = 127 ] || code=$again
  fi
  trap '' TERM
  let_filters_finish
}

# Runs the program as `docker run` would. NVIDIA's images turn on CUDA's forward compatibility, and extend PATH and
# LD_LIBRARY_PATH, in the file that BASH_ENV names. Only bash reads that, and the program is looked for after it.
become() {
  # shellcheck disable=SC2016
  set -- -c 'cd "$0" || exit 125
    command -v -- "$1" >/dev/null || { printf "taod: program not found: %s\n" "$1"; exit 127; }
    exec "$@"' "$PWD" "$@"
  # With a socket for its input, bash would otherwise read .bashrc instead.
  if [ "${BASH_ENV-}" ] && [ "$taod_bash" ]; then set -- "$taod_bash" --norc "$@"; else set -- /bin/sh "$@"; fi
  # A shell makes its background commands ignore INT and QUIT, which only a recent GNU env can undo.
  "$taod_env" --default-signal=INT /bin/sh -c : 2>/dev/null || exec "$@"
  exec "$taod_env" --default-signal=INT,QUIT "$@"
}
