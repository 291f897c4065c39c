#!/usr/bin/env bash
# on-request
# Installs the last commit as a user would, from a package and from git, and trains the example with each binary.
# It compiles the crate twice, in the debug profile, with the checkout's compiled dependencies.
# shellcheck source=tests/real/lib.sh
source "$(dirname "$0")/../lib.sh"

use_trainer
cargo=${CARGO:-cargo}
target=${CARGO_TARGET_DIR:-$REPO/target}

# In one target folder, cargo would take one source's build of the crate for another's.
forget_build() { rm -rf "$target"/debug/.fingerprint/taod-*; }
on_exit forget_build
install_taod() {
  forget_build
  "$cargo" install --debug --locked --target-dir "$target" "$@"
}

git clone --quiet "$REPO" "$WORK/clone"
(cd "$WORK/clone" && "$cargo" package --locked --no-verify --target-dir "$WORK/packaged")
tar -xzf "$WORK"/packaged/package/taod-*.crate -C "$WORK"
install_taod --root "$WORK/from-package" --path "$WORK"/taod-*/
install_taod --root "$WORK/from-git" --git "file://$WORK/clone" taod
# Whatever the binaries need must now be inside them.
rm -rf "$WORK/clone" "$WORK"/taod-*/

use_client
run_pytest install
