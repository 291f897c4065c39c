#!/usr/bin/env bash
# The trainer's PyTorch in one folder that any user can run, in any image: it has its own Python and C library.
#
#   env=$(pytorch.sh up DIR) && eval "$env"    # exports RIG_PYTORCH (this DIR), which holds the program `python`
#   pytorch.sh down DIR
usage="usage: $0 up|down DIR"
# shellcheck source=tests/real/rig.sh
source "$(dirname "$0")/../rig.sh"

up() {
  local python base packages libraries loader
  python=$(trainer_python)
  base=$(realpath "$python")
  packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  loader=$(realpath "$(ldd "$base" | awk '/ld-linux/ { print $1 }')")
  libraries=$dir/${loader%/*}
  mkdir -p "$dir/home/lib" "${libraries%/*}"
  link_or_copy "${loader%/*}" "$libraries"
  link_or_copy "$packages" "$dir/packages"
  link_or_copy "$("$python" -c 'import os; print(os.path.dirname(os.__file__))')" "$dir/home/lib/$(basename "${packages%/*}")"
  cp "$base" "$dir/home/python"
  ldd "$base" | awk '/libpython/ { print $3 }' | xargs -r cp -t "$dir/home/lib"
  cat >"$dir/python" <<SH
#!/bin/sh
export PYTHONHOME=$dir/home PYTHONPATH=$dir/packages PYTHON_EXEC=$dir/python
exec $dir$loader --library-path $dir/home/lib:$libraries $dir/home/python "\$@"
SH
  chmod +x "$dir/python"
  printf 'export RIG_PYTORCH=%q\n' "$dir"
}

case $action in
  up) up ;;
  down) ;;
  *) echo "$usage" >&2; exit 2 ;;
esac
