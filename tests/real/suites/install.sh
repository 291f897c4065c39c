#!/usr/bin/env bash
# on-request
# Installs the last commit as a user would, from a package and from git, and trains the example with each binary.
# It compiles the crate twice, in the debug profile, with the checkout's compiled dependencies.
# shellcheck source=tests/real/lib.sh
source "$(dirname "$0")/../lib.sh"

use_trainer
cargo=${CARGO:-cargo}
install=("$cargo" install --debug --locked --target-dir "${CARGO_TARGET_DIR:-$REPO/target}")

git clone --quiet "$REPO" "$WORK/clone"
(cd "$WORK/clone" && "$cargo" package --locked --no-verify --target-dir "$WORK/packaged")
tar -xzf "$WORK"/packaged/package/taod-*.crate -C "$WORK"
"${install[@]}" --root "$WORK/from-package" --path "$WORK"/taod-*/
"${install[@]}" --root "$WORK/from-git" --git "file://$WORK/clone" taod
# Whatever the binaries need must now be inside them.
rm -rf "$WORK/clone" "$WORK"/taod-*/

run_pytest install
