#!/usr/bin/env bash
# schemathesis on every OpenAPI document. FUZZ_EXAMPLES: requests for each operation. FUZZ_SEED: their seed.
# It runs on Postgres, which refuses more; FUZZ_DATABASE=sqlite changes that.
# shellcheck source=tests/real/lib.sh
source "$(dirname "$0")/../lib.sh"

# Generated URLs and bucket endpoints must lead nowhere.
rig_up loopback
read -ra pytest_prefix <<<"$LOOPBACK_EXEC"
postgres_beside_pytest
pytest_packages=(schemathesis==4.32.5)
run_pytest openapi
