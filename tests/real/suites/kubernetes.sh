#!/usr/bin/env bash
# The Kubernetes executor and the Helm chart on a real cluster.
# shellcheck source=tests/real/lib.sh
source "$(dirname "$0")/../lib.sh"

apt_install bash-static
rig_up kubernetes
rig_up pytorch
read -ra pytest_prefix <<<"$K8S_EXEC"
run_pytest kubernetes
