#!/usr/bin/env bash
# package.sh BINARY FOLDER: writes FOLDER/shardwright.tar.gz, which holds the binary and the libraries
# that it needs from the build environment, and runs wherever it is unpacked (glibc 2.28 or later).
set -euo pipefail

binary=$1
out=$2
prefix=$(dirname "$(dirname "$(command -v patchelf)")")
tree=$(mktemp -d)/shardwright
trap 'rm -rf "${tree%/*}"' EXIT

install -D -m 755 "$binary" "$tree/bin/shardwright"
install -m 644 "$(dirname "$0")/../LICENSE" "$tree"
while read -r _ _ library _; do
  if [[ $library == "$prefix"/* ]]; then install -D -m 755 -t "$tree/lib" "$library"; fi
done < <(ldd "$binary")
x86_64-conda-linux-gnu-strip --strip-unneeded "$tree/bin/shardwright" "$tree"/lib/lib{stdc++,gcc_s}.so*
patchelf --set-rpath '$ORIGIN/../lib' "$tree/bin/shardwright"

mkdir -p "$out"
tar -C "${tree%/*}" -czf "$out/shardwright.tar.gz" shardwright
echo "$out/shardwright.tar.gz"
