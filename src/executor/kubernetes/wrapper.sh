# shellcheck shell=sh disable=SC2034,SC2086,SC2154,SC2317
# Process 1 of a job's container. The scripts of `runtime` come before it.
TAOD_RECORD=/taod/records/node-$JOB_COMPLETION_INDEX
TAOD_PIPE=/taod/home/.taod-output

launch() {
  exec >&3 2>&3 3>&-
  # Exports the environment and sets the arguments.
  # shellcheck source=/dev/null
  . /taod/launch/launch.sh
  if ! command -v "$1" >/dev/null; then
    printf '%s' "$1" >"$TAOD_RECORD.missing"
    printf 'taod: the image has no program named %s\n' "$1"
    exit 127
  fi
  become "$@"
}

trap 'exit 143' TERM
mkfifo "$TAOD_PIPE" || exit 125
# With noclobber the file is created exclusively, so no second pod runs this node's program.
set -C
echo "$TAOD_POD_UID" >"$TAOD_RECORD.claim" || exit 125
set +C
echo "The output is in the job's log: taod logs $TAOD_JOB_ID"

# If the node loses power, this file's time says how long the program had run.
while true >"$TAOD_RECORD.alive"; sleep 5; do :; done 2>/dev/null &
taod_helpers=$!
start_copying "$TAOD_PIPE" "$TAOD_RECORD.log"
taod_helpers="$taod_helpers $copier"
exec 3>"$TAOD_PIPE"
rm "$TAOD_PIPE"

hold
exec 3>&-
while list_members && [ "$members" ]; do kill -KILL $members 2>/dev/null; done
finish_copying
echo "$code $signalled" >"$TAOD_RECORD.exit"
# Kubernetes would count a clean exit after an eviction as a success, and keep no word of it.
[ "$code$signalled" != 0signalled ] || code=143
exit "$code"
