#!/usr/bin/env bash
# The server and a real Slurm's two nodes as three clients of a real NFS, and the unit tests that need two clients.
# shellcheck source=tests/real/lib.sh
source "$(dirname "$0")/../lib.sh"

# Nothing can be installed or built inside the rig.
"$REAL/rigs/slurm.sh" install "$WORK/slurm"
UNIT_TESTS=$(cd "$REPO" && "${CARGO:-cargo}" test --locked --no-run --bin taod --message-format json-render-diagnostics |
  sed -n 's/.*"executable":"\([^"]*\/deps\/taod-[^"]*\)".*/\1/p')
export UNIT_TESTS
# Its kernel has one slow CPU for all three hosts.
export SLURM_RIG_NODE_TIMEOUT=600
pytest_prefix=("$REAL/rigs/nfs.sh" run "$WORK/nfs")
run_pytest nfs
