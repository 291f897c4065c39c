#!/usr/bin/env bash
# Workspaces against a real S3 server and Microsoft's emulator of Azure, checked with each vendor's own client.
# shellcheck source=tests/real/lib.sh
source "$(dirname "$0")/../lib.sh"

command -v openssl >/dev/null || apt_install openssl
rig_up s3
rig_up azurite
rig_up postgres
pytest_packages+=(boto3==1.45.8 azure-storage-blob==12.31.1)
run_pytest object_storage
