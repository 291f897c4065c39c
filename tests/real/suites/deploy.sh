#!/usr/bin/env bash
# What is under deploy/: the static build, run in busybox by the Helm chart on a real cluster, and native TLS.
# The first run compiles every dependency again.
# shellcheck source=tests/real/lib.sh
source "$(dirname "$0")/../lib.sh"

apt_install systemd
COMPOSE=$(conda_env compose docker-compose)/bin/docker-compose
STATIC_TAOD=$(CARGO_TARGET_DIR=$RIG_TOOLS/static-target "$REPO/deploy/build-static.sh" dev)
export COMPOSE STATIC_TAOD

rig_up kubernetes
read -ra pytest_prefix <<<"$K8S_EXEC"
run_pytest deploy
