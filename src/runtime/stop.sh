# shellcheck shell=sh disable=SC2013,SC2086
# Which of a job's processes get TERM, and when. Every executor uses this one rule.
# TERM to all at once would kill a trainer's loader workers, and TERM to the first alone would only kill a shell.

is_among() { case " $2 " in *" $1 "*) ;; *) false ;; esac }

# Sets `parent`, `born` and `catches_term`. Fails for a process that has ended or is on its way out.
inspect() {
  { read -r stat <"/proc/$1/stat"; } 2>/dev/null || return
  set -- ${stat##*) }
  [ $# -ge 32 ] || return
  # shellcheck disable=SC2034
  parent=$2 born=${20} catches_term=$((${32} >> 14 & 1))
  [ "$1" != Z ] && [ $(($7 & 4)) = 0 ]
}

# A script has its own name, so its interpreter is looked at too.
is_shell() {
  case $stat in *'(sh) '* | *'(bash) '* | *'(zsh) '*) return 0 ;; esac
  # shellcheck disable=SC3013
  [ "/proc/$1/exe" -ef /bin/sh ] || [ "/proc/$1/exe" -ef /bin/bash ]
}

# Sets `launchers` to those that would pass TERM to all below them, a loader's workers included. torchrun, and what
# started it, is known by its ranks.
find_launchers() {
  launchers='' files='' ranks=''
  for pid; do
    inspect "$pid" || continue
    files="$files /proc/$pid/environ"
    case $stat in *'(timeout) '* | *'(accelerate) '*) launchers="$launchers $pid" ;; esac
  done
  for file in $(grep -ls TORCHELASTIC_RUN_ID= $files </dev/null); do
    file=${file#/proc/}
    ranks="$ranks ${file%/*}"
  done
  for pid in $ranks; do
    # shellcheck disable=SC3013
    while inspect "$pid" && is_among "$parent" "$*" && [ "/proc/$pid/ns/mnt" -ef "/proc/$parent/ns/mnt" ]; do
      pid=$parent
      is_among "$pid" "$ranks" || launchers="$launchers $pid"
    done
  done
}

# choose PID...: sets `chosen` to those of a job's processes whose turn it is.
choose() {
  find_launchers "$@"
  candidates='' savers='' chosen=''
  for pid; do
    inspect "$pid" || continue
    # The end of a pipeline, such as tee, has a saver's last lines still to pass on.
    [ "$catches_term" = 1 ] || [ ! -p "/proc/$pid/fd/0" ] || continue
    if ! is_shell "$pid"; then
      ! is_among "$pid" "$launchers" || continue
      [ "$catches_term" = 0 ] || savers="$savers $pid"
    fi
    candidates="$candidates $pid"
  done
  # What a saver has started is left to it. A shell is no saver: its trap waits for its child.
  for candidate in $candidates; do
    pid=$candidate
    while inspect "$pid" && is_among "$parent" "$*"; do
      pid=$parent
      ! is_among "$pid" "$savers" || continue 2
    done
    chosen="$chosen $candidate"
  done
  chosen=${chosen:-$*}
}

# Until no process is left, or `nap` fails. The caller defines that, and `list_members`, which sets `members`.
# shellcheck disable=SC2154
stop_in_turn() {
  while list_members && [ "$members" ]; do
    choose $members
    kill -TERM $chosen 2>/dev/null
    kill -CONT $chosen 2>/dev/null
    for awaited in $chosen; do
      while inspect "$awaited"; do nap || return; done
    done
    let_output_through || return
  done
}

# What a program leaves behind may still be passing on its last output.
let_output_through() {
  list_members
  [ -z "$members" ] || { nap && nap; }
}

# is_draining PID...: whether one reads a pipe that none writes to any more, as the xz of `tee >(xz >out)` does.
is_draining() {
  for reader; do
    [ -p "/proc/$reader/fd/0" ] || continue
    for writer; do
      # shellcheck disable=SC3013
      if [ "/proc/$reader/fd/0" -ef "/proc/$writer/fd/1" ] || [ "/proc/$reader/fd/0" -ef "/proc/$writer/fd/2" ]; then
        continue 2
      fi
    done
    return 0
  done
  return 1
}

# Once the program has ended by itself. A shell does not wait for such a filter, which has its last input to go.
let_filters_finish() {
  let_output_through
  looks=300
  while [ "$members" ] && list_members && is_draining $members && [ $((looks -= 1)) -gt 0 ]; do sleep 0.1; done
  [ "$looks" = 300 ] || let_output_through
}
