#!/usr/bin/env bash
# Azurite, Microsoft's emulator of Azure Blob Storage, on a free loopback port with a fresh key. Needs Node.js.
#
#   env=$(azurite.sh up DIR) && eval "$env"    # exports AZURE_ENDPOINT, AZURE_ACCOUNT and AZURE_KEY
#   azurite.sh down DIR
set -euo pipefail
usage="usage: $0 up|down DIR"
action=${1:?$usage}
dir=$(realpath -m "${2:?$usage}")

# shellcheck source=tests/real/tools.sh
source "$(dirname "$0")/../tools.sh"
# shellcheck source=tests/real/daemons.sh
source "$(dirname "$0")/../daemons.sh"

install_with_npm() { npm install --silent --no-audit --no-fund --ignore-scripts --prefix "$@"; }

up() {
  local tools port key account=rigaccount
  command -v npm >/dev/null || apt_install npm
  # Later versions need Node.js 22.
  tools=$(install_once azurite install_with_npm azurite@3.35.0)
  mkdir -p "$dir/data"
  port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
  key=$(head -c 32 /dev/urandom | base64)
  spawn azurite env -i HOME="$dir" PATH="$PATH" AZURITE_ACCOUNTS="$account:$key" \
    node "$tools/node_modules/azurite/dist/src/blob/main.js" --disableTelemetry --skipApiVersionCheck --silent \
    --blobHost 127.0.0.1 --blobPort "$port" --location "$dir/data"
  await grep -qs "successfully listens" "$dir/azurite.log"
  printf 'export %s=%q\n' AZURE_ENDPOINT "http://127.0.0.1:$port/$account" AZURE_ACCOUNT $account AZURE_KEY "$key"
}

case $action in
  up) up ;;
  down) halt azurite KILL ;;
  *) echo "$usage" >&2; exit 2 ;;
esac
