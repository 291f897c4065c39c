# shellcheck shell=sh
# A program writes to a pipe, so that `>/dev/stderr` cannot truncate its log. These copy that pipe on a cluster.

# start_copying FIFO LOG: sets `copier`. The caller then opens FIFO for writing.
start_copying() {
  (
    trap '' TERM
    # The program waits meanwhile. Only what cat held when its write failed is lost.
    until cat; do
      until sleep 1 && printf '\ntaod: some output is missing here, as the log could not be written\n'; do :; done
    done
  ) <"$1" >>"$2" 2>/dev/null &
  copier=$!
}

# Not for ever: the disk may be full, or the pipe held by a process that cannot be found.
finish_copying() {
  for pause in 0.01 0.02 0.05 0.1 0.2 0.5 1 1 1 1 1 1 1 1 1 1; do
    inspect "$copier" || return 0
    sleep "$pause"
  done
  kill -KILL "$copier"
}
