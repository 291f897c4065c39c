# shellcheck shell=sh
# One task of the doctor's job. $1 is a file in a dataset, $2 the text of probe.py, $3 which world to form.
say() { echo "doctor: $1 $2"; }

say node "$(uname -n)"
say data "$(cat "$1")"
echo >"written-by-$TAOD_NODE_RANK"
[ -z "$CUDA_VISIBLE_DEVICES" ] || say gpus "$(nvidia-smi -L 2>&1 | head -n 1)"
for runtime in apptainer singularity; do
  version=$("$runtime" --version 2>/dev/null) && say runtime "$version" && break
done
[ -z "${PMIX_NAMESPACE:-}${PMI_RANK:-}" ] || say launcher "${PMIX_NAMESPACE:-PMI}"
[ "$3" = none ] || ! command -v python3 >/dev/null || exec python3 -c "$2" "$3"
