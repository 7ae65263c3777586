#!/usr/bin/env bash
# Gets the programs that the tests of deploy/ and of the page run, unless the PATH or the environment given has them.
set -euo pipefail
venv=$(realpath -m "$1")
tools=$venv/tools
PATH="$venv/bin:$PATH:/usr/sbin"

lacks() {
  if [[ $1 == docker-compose ]]; then
    ! docker compose version &>/dev/null && ! command -v docker-compose >/dev/null
  else
    ! command -v "$1" >/dev/null
  fi
}

# Unpacked, not installed: that needs no root and leaves no service behind.
unpack() {
  local package=$1 program=$2
  "${apt[@]}" download "$package"
  dpkg --fsys-tarfile "$package"_*.deb | tar -x "./$program"
  rm "$package"_*.deb
  ln -sf "$tools/$program" "$venv/bin/"
}

get_from_debian() {
  mkdir -p "$tools/lists/partial" && cd "$tools"
  local lists=(-o "Dir::State::Lists=$tools/lists" -o Dir::Cache::pkgcache= -o Dir::Cache::srcpkgcache=)
  local apt=(apt-get -qq "${lists[@]}") packages=() sudo=()
  "${apt[@]}" update
  if lacks nginx; then unpack nginx usr/sbin/nginx; fi
  if lacks promtool; then
    # It has had a package of its own since Debian 13.
    if apt-cache "${lists[@]}" show promtool 2>/dev/null | grep '^Version' >/dev/null; then
      unpack promtool usr/bin/promtool
    else
      unpack prometheus usr/bin/promtool
    fi
  fi
  # These two need their libraries, and are not servers.
  if lacks chromium; then packages+=(chromium); fi
  if lacks systemd-analyze; then packages+=(systemd); fi
  if ((${#packages[@]})); then
    ((EUID == 0)) || sudo=(sudo)
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive "${apt[@]}" install -y --no-install-recommends "${packages[@]}" >/dev/null
  fi
}

mkdir -p "$venv/bin"
if lacks docker-compose && command -v micromamba >/dev/null; then
  micromamba create -qy -p "$tools/compose" -c conda-forge docker-compose
  ln -sf "$tools/compose/bin/docker-compose" "$venv/bin/"
fi
if command -v apt-get >/dev/null && { lacks nginx || lacks promtool || lacks chromium || lacks systemd-analyze; }; then
  get_from_debian
fi

missing=()
for program in nginx promtool systemd-analyze chromium docker-compose; do
  if lacks "$program"; then missing+=("$program"); fi
done
if ((${#missing[@]})); then
  echo "The tests need: ${missing[*]}. On Debian they are fetched (Compose only if micromamba is there;" \
    "Docker's own plug-in will do). Elsewhere, put them on the PATH." >&2
  [[ -z ${CI:-} ]] || exit 1
  echo "The tests that need them are skipped." >&2
fi
