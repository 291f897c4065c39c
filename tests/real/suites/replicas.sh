#!/usr/bin/env bash
# Two servers on one real Postgres, with a pool on a real Kubernetes. REPLICA_JOBS: jobs in each failover test.
# shellcheck source=tests/real/lib.sh
source "$(dirname "$0")/../lib.sh"

K8S_GPUS=8 rig_up kubernetes
read -ra pytest_prefix <<<"$K8S_EXEC"
# Postgres joins the cluster's network namespace, where nothing can be installed.
apt_install postgresql
on_exit "$REAL/rigs/postgres.sh" down "$WORK/postgres"
exports=$("${pytest_prefix[@]}" "$REAL/rigs/postgres.sh" up "$WORK/postgres")
eval "$exports"
run_pytest replicas
