# shellcheck shell=sh
# Process 1 of a job's container. It uses only what every sh has built in.
TAOD_RECORD=/taod/records/node-$JOB_COMPLETION_INDEX

signalled=
trap 'signalled=signalled; trap "" TERM; kill -TERM 0' TERM

# With noclobber the file is created exclusively, so no second pod runs this node's program.
set -C
echo "$TAOD_POD_UID" >"$TAOD_RECORD.claim" || exit 125
set +C
echo "The output is in the job's log: taod logs $TAOD_JOB_ID"
[ -z "$signalled" ] || exit 143

(
  # Exports the environment and sets the arguments.
  # shellcheck source=/dev/null
  . /taod/launch/launch.sh
  if ! command -v "$1" >/dev/null; then
    printf '%s' "$1" >"$TAOD_RECORD.missing"
    printf 'taod: the image has no program named %s\n' "$1"
    exit 127
  fi
  exec "$@"
) >>"$TAOD_RECORD.log" 2>&1 &
program=$!

wait "$program"
code=$?
if [ "$signalled" ]; then
  # The signal cut the first wait short, unless the program had just ended.
  wait "$program"
  again=$?
  [ "$again" = 127 ] || code=$again
fi
echo "$code $signalled" >"$TAOD_RECORD.exit"
# Kubernetes would count a clean exit after an eviction as a success, and keep no word of it.
[ "$code$signalled" != 0signalled ] || code=143
exit "$code"
