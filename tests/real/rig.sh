# shellcheck shell=bash disable=SC2034,SC2154
# Sourced first by a rig that is run as `NAME.sh ACTION DIR`, once it has set `usage`. Gives it `action`, `dir`, and
# the functions of tools.sh and daemons.sh.
set -euo pipefail
action=${1:?$usage}
dir=$(realpath -m "${2:?$usage}")

# shellcheck source=tests/real/tools.sh
source "$(dirname "${BASH_SOURCE[0]}")/tools.sh"
# shellcheck source=tests/real/daemons.sh
source "$(dirname "${BASH_SOURCE[0]}")/daemons.sh"

free_port() { python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'; }
