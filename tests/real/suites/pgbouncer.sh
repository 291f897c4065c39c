#!/usr/bin/env bash
# Two servers that reach a real Postgres through a real PgBouncer.
# shellcheck source=tests/real/lib.sh
source "$(dirname "$0")/../lib.sh"

rig_up postgres
rig_up pgbouncer
run_pytest pgbouncer
