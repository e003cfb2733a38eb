#!/usr/bin/env bash
# Installs the real MIOpen and hipRTC, from Debian, into a root file system of their own.
#
#   .ci/miopen-root.sh DIR [6|7]    as root; does nothing if DIR is complete
#   DIR/enter COMMAND...            runs a command inside
#
# 6, the default, is ROCm 6.4 with MIGraphX (6 GB). 7 is ROCm 7.2, from Debian experimental (2.5 GB).
set -euo pipefail

usage="usage: miopen-root.sh DIR [6|7]"
release=${2:-6}
packages=(libmiopen-dev libamdhip64-dev gcc libc6-dev python3) # The tests check our constants against the headers.
hooks=()
case $release in
6) # This MIOpen compiles its kernels with clang itself.
  packages+=(migraphx libhiprtc6 clang-21 clang-tools-21 lld-21 llvm-21 rocm-device-libs-21)
  ;;
7)
  packages+=(libhiprtc7)
  from_experimental='*miopen* *hip* *comgr* *rocm* *hsa* *rocblas* *roctx* *rocprofiler*'
  pin="Package: $from_experimental\nPin: release a=experimental\nPin-Priority: 600\n"
  hooks=(
    --setup-hook='sed -i "p; s/ sid / experimental /" "$1/etc/apt/sources.list"'
    --setup-hook="printf '$pin' >\"\$1/etc/apt/preferences.d/rocm\""
  )
  ;;
*) echo "$usage" >&2 && exit 2 ;;
esac

bootstrap() {
  if ! command -v mmdebstrap >/dev/null; then
    apt-get update -qq
    apt-get install -y -qq mmdebstrap
  fi
  # A snapshot mirror needs this setting of the host's, which mmdebstrap would not read.
  local check_expiry=true
  eval "$(apt-config shell check_expiry Acquire::Check-Valid-Until)"
  mmdebstrap --variant=apt --include="${packages[*]}" "${hooks[@]}" \
    --aptopt="Acquire::Check-Valid-Until \"$check_expiry\"" sid "$1"
}

# Debian's MIOpen of ROCm 6 looks for clang where it lay on the machine that built the package.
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
# ROCm 6's MIOpen passes clang `-isystem /usr/include`, after which libstdc++ cannot find math.h. This edits it out.
export CCC_OVERRIDE_OPTIONS='# s/^.usr.include$/./'
exec unshare --mount --mount-proc="$root/proc" chroot "$root" "$@"
SCRIPT
  chmod +x "$1/enter.draft"
  mv "$1/enter.draft" "$1/enter"
}

root=$(realpath -m "${1:?$usage}")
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
