#!/bin/bash
# Usage: install.sh PREFIX
# Installs Tensile's command names and CMake package, for the tensile in PREFIX/bin.
set -euo pipefail
prefix=$1 source=$(dirname "$0")

install -D -t "$prefix/bin" "$source/bin/TensileCreateLibrary"
for name in Tensile TensileBenchmarkCluster TensileGetPath TensileMergeLibrary \
  TensileRetuneLibrary tensileBenchmarkLibraryClient; do
  ln -sf TensileCreateLibrary "$prefix/bin/$name"
done
install -D -m 644 -t "$prefix/lib/cmake/Tensile" "$source"/cmake/*.cmake
