#!/usr/bin/env bash
# Makes the archives in this folder with the real programs. Needs GNU tar, bsdtar, zip, 7z, zstd, bzip2 and xz.
set -euo pipefail
out=$(realpath "$(dirname "$0")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
mkdir -p pets/images_train/cat
echo cat >pets/classes.txt
printf 'miaow%.0s' {1..1000} >pets/images_train/cat/1.png

tar -c --zstd -f plain.tar.zst pets
tar -c pets | pzstd -q -o parallel.tar.zst
tar -c pets | zstd -q --long=31 -o wide.tar.zst
tar -c pets | xz --lzma2=dict=192MiB,mf=hc3 >wide.tar.xz
tar -cz -V 'Backup of Monday' -f label.tar.gz pets
tar -cz -g snapshot -f incremental.tar.gz pets
tar -cz --format=posix -V Monday -g other-snapshot -f posix.tar.gz pets
# To a pipe, bsdtar pads what it has compressed to a whole block.
bsdtar -cj -b 2 -f - pets | cat >padded.tar.bz2
7z a -bso0 -mm=Deflate64 deflate64.zip pets
zip -qr -fz zip64.zip pets
zip -qr -s 1m one-part.zip pets
zip -qr -P secret password.zip pets
7z a -bso0 -mm=PPMd ppmd.zip pets
truncate -s 1M holes
tar -czS --format=posix --sparse-version=0.0 -f sparse.tar.gz holes
mv ./*.tar.* ./*.zip "$out"

# The smallest part that zip makes has 64 KiB. Its start is enough.
head -c 65536 /dev/zero >pets/large
zip -qr0 -s 64k split.zip pets/classes.txt pets/large
head -c 300 split.z01 >"$out/split.z01"
mv split.zip "$out"
