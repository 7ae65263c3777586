#!/usr/bin/env bash
# Makes sure that the tests find redis-server 7 or later: on the PATH, or else in the environment given.
set -euo pipefail
venv=$(realpath "$1")

if PATH="$venv/bin:$PATH" redis-server --version 2>/dev/null | grep -qE 'v=([7-9]|[1-9][0-9])\.'; then
  exit 0
elif command -v micromamba >/dev/null; then
  micromamba create -qy -p "$venv/redis" -c conda-forge redis-server
  ln -sf "$venv/redis/bin/redis-server" "$venv/bin/redis-server"
elif command -v apt-get >/dev/null; then
  # Unpacked, not installed: that needs no root and starts no service.
  mkdir -p "$venv/redis/lists/partial" && cd "$venv/redis"
  apt=(apt-get -qq -o "Dir::State::Lists=$PWD/lists" -o Dir::Cache::pkgcache= -o Dir::Cache::srcpkgcache=)
  "${apt[@]}" update
  "${apt[@]}" download redis-tools libatomic1 libjemalloc2 liblzf1
  for package in *.deb; do dpkg -x "$package" .; done
  ln -sf redis-check-rdb usr/bin/redis-server # one program, which goes by its name
  printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s" "$@"\n' "$(echo "$PWD"/usr/lib/*-gnu)" "$PWD/usr/bin/redis-server" \
    >"$venv/bin/redis-server"
  chmod +x "$venv/bin/redis-server"
else
  echo "The tests need redis-server 7 or later. Install it, or micromamba." >&2
  exit 1
fi
