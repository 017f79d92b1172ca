#!/usr/bin/env bash
# bundle.sh BINARY FOLDER: puts in FOLDER the binary and the libraries that it needs from the build
# environment. It then runs wherever the folder is moved (glibc 2.28 or later).
set -euo pipefail

binary=$1
tree=$2
prefix=$(dirname "$(dirname "$(command -v patchelf)")")

install -D -m 755 "$binary" "$tree/bin/shardwright"
install -m 644 "$(dirname "$0")/../LICENSE" "$tree"
while read -r _ _ library _; do
  if [[ $library == "$prefix"/* ]]; then install -D -m 755 -t "$tree/lib" "$library"; fi
done < <(ldd "$binary")
x86_64-conda-linux-gnu-strip --strip-unneeded "$tree/bin/shardwright" "$tree"/lib/lib{stdc++,gcc_s}.so*
# An RPATH, unlike a RUNPATH, comes before the LD_LIBRARY_PATH that a trainer may have set.
patchelf --force-rpath --set-rpath '$ORIGIN/../lib' "$tree/bin/shardwright"
