#!/usr/bin/env bash
# Builds a taod that needs no shared library, so that it starts inside any Linux image, and prints its path.
#
#   deploy/build-static.sh [PROFILE]    # release by default
#
# Needs Rust, a C compiler and the C library's static archive (Debian: libc6-dev; Fedora: glibc-static).
set -euo pipefail
profile=${1:-release}
cd "$(dirname "$0")/.."

# Naming the target keeps the flag away from procedural macros, which cannot be linked statically.
target=$(rustc --print host-tuple)
RUSTFLAGS="${RUSTFLAGS:-} -C target-feature=+crt-static" \
  "${CARGO:-cargo}" build --locked --bin taod --profile "$profile" --target "$target"

[[ $profile != dev ]] || profile=debug
realpath "${CARGO_TARGET_DIR:-target}/$target/$profile/taod"
