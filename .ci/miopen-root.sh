#!/usr/bin/env bash
# Installs the real MIOpen and MIGraphX, from Debian unstable, into a root file system of their own.
#
#   .ci/miopen-root.sh DIR        as root; about 6 GB; does nothing if DIR is complete
#   DIR/enter COMMAND...          runs a command inside
set -euo pipefail

packages=(
  libmiopen1 migraphx libhiprtc6 python3
  libmiopen-dev libamdhip64-dev gcc libc6-dev                 # The tests check our constants against the headers.
  clang-21 clang-tools-21 lld-21 llvm-21 rocm-device-libs-21  # MIOpen compiles its kernels with these.
)

bootstrap() {
  if ! command -v mmdebstrap >/dev/null; then
    apt-get update -qq
    apt-get install -y -qq mmdebstrap
  fi
  # A snapshot mirror needs this setting of the host's, which mmdebstrap would not read.
  local check_expiry=true
  eval "$(apt-config shell check_expiry Acquire::Check-Valid-Until)"
  mmdebstrap --variant=apt --include="${packages[*]}" \
    --aptopt="Acquire::Check-Valid-Until \"$check_expiry\"" sid "$1"
}

# Debian's libMIOpen looks for clang where it lay on the machine that built the package.
link_compiler() {
  local expected
  for expected in $(grep -aohE '/build/[[:alnum:]/.+_-]+/clang-21' "$1"/usr/lib/*/libMIOpen.so.1 | sort -u); do
    mkdir -p "$1${expected%/*}"
    ln -sf /usr/bin/clang-21 "$1$expected"
  done
}

write_enter() {
  cat >"$1/enter.draft" <<'SCRIPT'
#!/usr/bin/env bash
root=$(dirname "$(realpath "$0")")
# MIOpen passes clang `-isystem /usr/include`, after which libstdc++ cannot find math.h. This edits it out.
export CCC_OVERRIDE_OPTIONS='# s/^.usr.include$/./'
exec unshare --mount --mount-proc="$root/proc" chroot "$root" "$@"
SCRIPT
  chmod +x "$1/enter.draft"
  mv "$1/enter.draft" "$1/enter"
}

root=$(realpath -m "${1:?usage: miopen-root.sh DIR}")
if [[ ! -x $root/enter ]]; then
  # Built beside DIR and renamed when whole, so that an interrupted run leaves nothing in the next one's way.
  mkdir -p "$(dirname "$root")"
  draft=$(mktemp -d "$root.XXXXXX")
  trap 'rm -rf --one-file-system "$draft"' EXIT
  bootstrap "$draft"
  link_compiler "$draft"
  write_enter "$draft"
  mv -T "$draft" "$root"
fi
