#!/usr/bin/env bash
# Gets Bochs 3, in which the full tests run AVX-512 BF16 and AMX. Debian 12's is too old for them, so that of Debian 13
# is unpacked with its libraries into the environment given, and nothing is installed.
set -euo pipefail
venv=$(realpath -m "$1")
root=$venv/tools/bochs
if [[ -x $venv/bin/bochs ]]; then exit 0; fi
keyring=/usr/share/keyrings/debian-archive-keyring.gpg
if ! command -v apt-get >/dev/null || [[ ! -e $keyring || $(uname -m) != x86_64 ]]; then
  echo "Bochs is fetched only on Debian for x86. The tests that need it are skipped." >&2
  exit 0
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
chmod 755 "$work" # apt downloads as a user of its own
mkdir -p "$work/lists/partial" "$work/archives/partial" "$root" "$venv/bin"
echo "deb [signed-by=$keyring] http://deb.debian.org/debian trixie main" >"$work/sources.list"
touch "$work/status"
apt=(apt-get -qq -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=- -o "Dir::Cache=$work"
  -o "Dir::State::Lists=$work/lists" -o "Dir::State::Status=$work/status" -o Debug::NoLocking=1)
"${apt[@]}" update
"${apt[@]}" install -y --download-only --no-install-recommends bochs bochs-term >/dev/null
for package in "$work"/archives/*.deb; do dpkg-deb -x "$package" "$root"; done

libraries=$root/usr/lib/x86_64-linux-gnu
cat >"$venv/bin/bochs" <<SCRIPT
#!/bin/sh
export LTDL_LIBRARY_PATH="$libraries/bochs/plugins"
exec "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" "$root/usr/bin/bochs-bin" "\$@"
SCRIPT
chmod +x "$venv/bin/bochs"
