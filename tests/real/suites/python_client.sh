#!/usr/bin/env bash
# The Python client against a real server, installed by pip: from a git URL on Python 3.9, and from a wheel.
# shellcheck source=tests/real/lib.sh
source "$(dirname "$0")/../lib.sh"

oldest=$(conda_env python-3.9 python=3.9)
for pair in "git $oldest/bin/python" "wheel python3"; do
  read -r source python <<<"$pair"
  package=$(client_from "$source")
  "$python" -m venv "$WORK/$source"
  "$WORK/$source/bin/pip" install -q --disable-pip-version-check "$package" pytest==8.4.2
  "$WORK/$source/bin/python" -m pytest -p no:cacheprovider --basetemp "$WORK/t" -v --tb=short \
    "$REAL/test_python_client.py"
done
