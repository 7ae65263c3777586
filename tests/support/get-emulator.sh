#!/usr/bin/env bash
# Gets qemu-user and a linker for Arm, with which the full tests run the integer kernels' NEON form.
set -euo pipefail
if command -v qemu-aarch64 >/dev/null && command -v aarch64-linux-gnu-ld >/dev/null; then exit 0; fi
if ! command -v apt-get >/dev/null; then
  echo "The full tests need qemu-aarch64 and aarch64-linux-gnu-ld on the PATH." >&2
  exit 0
fi
sudo=()
((EUID == 0)) || sudo=(sudo)
"${sudo[@]}" apt-get -qq update
"${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq install -y --no-install-recommends \
  qemu-user binutils-aarch64-linux-gnu >/dev/null
