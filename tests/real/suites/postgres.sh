#!/usr/bin/env bash
# The HTTP tests again, each on a database of its own in a real PostgreSQL server.
# shellcheck source=tests/real/lib.sh
source "$(dirname "$0")/../lib.sh"

rig_up postgres
cd "$REPO" || exit
# Backups call pg_dump.
PATH=$POSTGRES_BIN:$PATH "${CARGO:-cargo}" test --locked --test http
