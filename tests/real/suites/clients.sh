#!/usr/bin/env bash
# NVIDIA's own clients from PyPI, and the calls of its notebooks, with a real S3 server. NVIDIA's trainers
# need a GPU, so tests/stand-ins takes their place.
# shellcheck source=tests/real/lib.sh
source "$(dirname "$0")/../lib.sh"

libraries=(click==8.5.1 requests==2.34.2)
for version in 4.0.1 5.0.0.1 5.2.0 5.3.0 5.5.1; do
  python_env "tao-client-$version" "nvidia-tao-client==$version" "${libraries[@]}" >/dev/null
done
# These declare a gigabyte of packages that only NVIDIA's server imports.
for version in 6.0.0 6.26.3; do
  python_env "tao-client-$version" --no-deps "nvidia-tao-client==$version" "nvidia-tao-core==$version" \
    "${libraries[@]}" pyyaml urllib3 idna certifi charset-normalizer >/dev/null
done

rig_up s3
run_pytest clients "$REAL/test_notebooks.py"
