#!/bin/sh
# Installs, upgrades, rolls back or removes Kiln for Linux. It needs no root.
#
# Each version is verified, unpacked and tried in a folder of its own under PREFIX/lib/kiln/versions.
# One rename of the link PREFIX/bin/kiln then switches to it, so whatever stops this script leaves
# the old version or the new one. Nothing runs before the last line, so a cut download does nothing.
#
# shellcheck disable=SC3013 # `test -ef` is in POSIX 2024, and long before in dash and BusyBox.

# The builder fills these in.
built_version=''
release_url=''

usage() {
    cat <<END
usage: install.sh [--prefix DIR] [--from DIR_OR_URL] [--version V] [--uninstall]

  --prefix DIR   install DIR/bin/kiln and DIR/lib/kiln (default: ~/.local)
  --from PLACE   the folder or address that holds the archive and SHA256SUMS
  --version V    install, or go back to, version V
  --uninstall    remove Kiln from the prefix; models stay
END
}

say() { printf '%s\n' "$*"; }
has() { command -v "$1" >/dev/null 2>&1; }

fail() {
    say "install.sh: $*" >&2
    exit 1
}

misuse() {
    say "install.sh: $*" >&2
    usage >&2
    exit 2
}

read_options() {
    prefix=${HOME:+$HOME/.local} from='' version='' action=install_kiln
    while [ $# -gt 0 ]; do
        case $1 in
        --prefix | --from | --version)
            [ -n "${2-}" ] || misuse "$1 needs a value"
            set_option "$1" "$2"
            shift
            ;;
        --prefix=?* | --from=?* | --version=?*) set_option "${1%%=*}" "${1#*=}" ;;
        --uninstall) action=uninstall_kiln ;;
        -h | --help) usage && exit ;;
        *) misuse "unknown option $1" ;;
        esac
        shift
    done
    case $version in *[!0-9A-Za-z.+-]*) misuse "$version is no version" ;; esac
    # shellcheck disable=SC2088 # The shell leaves the tilde of --prefix=~/dir to us.
    case $prefix in
    '') misuse "HOME is not set, so give --prefix" ;;
    '~/'*) prefix=$HOME/${prefix#??} ;;
    [!/]*) prefix=$PWD/$prefix ;;
    esac
    prefix=${prefix%/}
    link=$prefix/bin/kiln home=$prefix/lib/kiln
}

set_option() {
    case $1 in
    --prefix) prefix=$2 ;;
    --from) from=$2 ;;
    --version) version=${2#v} ;;
    esac
}

# Makes a folder and its parents, and lists the new ones, deepest first, in $made.
make_folder() {
    [ -z "$1" ] || [ -d "$1" ] && return
    make_folder "${1%/*}"
    mkdir -p "$1" || fail "cannot make $1: choose another --prefix"
    made="$1
$made"
}

# Sets $stamp to a name that no other process has had since boot; empty if process $1 has ended.
stamp_process() {
    stamp=''
    { read -r status <"/proc/$1/stat"; } 2>/dev/null || return 0
    # shellcheck disable=SC2086 # Splits the fields: the first is the state, and the 20th the start time.
    set -- "$1" ${status##*) }
    [ "$2" = Z ] || stamp=$1.${21}
}

# Sets $rival to the least process id among the other installers at work here, and clears up after dead ones.
find_rival() {
    rival=''
    for other in "$home"/.work.*; do
        if [ ! -d "$other" ] || [ "$other" = "$work" ]; then continue; fi
        other_stamp=${other##*/.work.}
        other_id=${other_stamp%%.*}
        stamp_process "$other_id"
        if [ "$stamp" != "$other_stamp" ]; then
            rm -rf "$other" || :
        elif [ "$other_id" -lt "${rival:-$((other_id + 1))}" ]; then
            rival=$other_id
        fi
    done
}

# Waits until this is the only installer at work. Each shows its work folder before it looks for
# others, so two cannot both see none; of two that see each other, the later withdraws.
take_turn() {
    stamp_process $$
    [ -n "$stamp" ] || fail "/proc is not mounted"
    work=$home/.work.$stamp made='' waited=''
    trap tidy EXIT
    trap 'exit 1' HUP INT TERM
    while :; do
        make_folder "$home"
        mkdir -p "$work" || fail "cannot write to $home: choose another --prefix"
        find_rival
        [ -n "$rival" ] || return 0
        [ "$rival" -gt $$ ] || rmdir "$work"
        [ -n "$waited" ] || say "Waiting for another installer (process $rival)."
        waited=yes
        sleep 1
    done
}

# Removes the work folder and, when no version is installed, the folders that installing made.
tidy() {
    rm -rf "$work"
    if rmdir "$home/versions" 2>/dev/null || [ ! -d "$home/versions" ]; then
        [ ! -f "$home/folders" ] || made=$made$(cat "$home/folders")
        rm -f "$home/folders"
        say "$made" | sort -r | while IFS= read -r folder; do rmdir "$folder" 2>/dev/null || :; done
    fi
}

# Sets $current to the folder of the version that the link leads to, if any.
find_current() {
    current=''
    for folder in "$home"/versions/*; do
        if [ "$link" -ef "$folder/bin/kiln" ]; then current=$folder; fi
    done
}

# get NAME: copies one file of the release into the work folder.
get() {
    case $from in
    *://*)
        if has curl; then
            curl --fail --silent --show-error --location --retry 2 --connect-timeout 30 \
                --speed-limit 1 --speed-time 60 --output "$work/$1" --url "${from%/}/$1"
        elif has wget; then
            wget -q -T 60 -O "$work/$1" -- "${from%/}/$1"
        else
            fail "downloading needs curl or wget"
        fi
        ;;
    *) cat <"$from/$1" >"$work/$1" ;;
    esac || fail "cannot get $1 from $from into $home; nothing was changed"
}

sha256() {
    if has sha256sum; then
        sha256sum
    elif has shasum; then
        shasum -a 256
    elif has openssl; then
        openssl dgst -sha256 -r
    else
        fail "verifying needs sha256sum, shasum or openssl"
    fi
}

# Sets $from to the release's place: the option, the folder of this script, or the release's address.
find_release() {
    beside=$(dirname -- "$0")
    if [ -z "$from" ] && [ "${0##*/}" = install.sh ] &&
        [ -f "$beside/kiln-${version:-$built_version}-$target.tar.gz" ]; then
        from=$beside
    fi
    from=${from:-$release_url}
    case $from in
    '') fail "say with --from which folder or address holds the release" ;;
    *'{version}'*) from=${from%%'{version}'*}${version:-$built_version}${from#*'{version}'} ;;
    esac
}

# Gets, verifies and unpacks the release, and sets $new to its folder.
unpack_release() {
    find_release
    get SHA256SUMS
    archive=''
    tr -d '\r*' <"$work/SHA256SUMS" >"$work/sums"
    while read -r hash name || [ -n "$hash" ]; do
        # shellcheck disable=SC2254 # Without --version, any version matches.
        case $name in
        */*) ;;
        kiln-${version:-*}-$target.tar.gz) archive=$name expected=$hash ;;
        esac
    done <"$work/sums"
    [ -n "$archive" ] || fail "SHA256SUMS in $from lists no kiln-${version:-VERSION}-$target.tar.gz"

    get "$archive"
    found=$(sha256 <"$work/$archive")
    [ "${found%% *}" = "$expected" ] ||
        fail "$archive is cut or corrupt: its checksum is not the one in SHA256SUMS; nothing was changed"
    (cd "$work" && tar -xzf "./$archive") || fail "cannot unpack $archive (is the disk full?); nothing was changed"

    new=$work/${archive%.tar.gz}
    version=${archive#kiln-}
    version=${version%"-$target.tar.gz"}
}

# Sets $new to a kept copy of the version asked for, unless the release's place was named and may have it.
find_kept() {
    new=''
    case $from in *://*) return ;; ?*) [ ! -f "$from/kiln-$version-$target.tar.gz" ] || return 0 ;; esac
    for folder in "$home/versions/$version"_*; do
        if [ -n "$version" ] && [ -d "$folder" ]; then new=$folder; fi
    done
}

# Runs the new version where it lies. Where no variant of it works, it must not replace a version that does.
try_new() {
    "$new/bin/kiln" --version >/dev/null || fail "version $version does not start here; nothing was changed"
    if [ -n "$current" ] && ! diagnosis=$("$new/bin/kiln" doctor 2>&1) && "$link" doctor >/dev/null 2>&1; then
        say "$diagnosis" >&2
        fail "no variant of version $version works here; nothing was changed"
    fi
}

switch_to_new() {
    make_folder "$prefix/bin"
    make_folder "$home/versions"
    printf '%s' "$made" >>"$home/folders"
    case $new in "$work"/*)
        placed=$home/versions/${version}_$(date -u +%Y%m%d%H%M%S)_$$
        mv "$new" "$placed"
        new=$placed
        ;;
    esac
    # A relative link lets the prefix be moved, but is wrong where bin is itself a link.
    if [ "$prefix/bin/.." -ef "$prefix/" ]; then leads_to=..${new#"$prefix"}; else leads_to=$new; fi
    ln -sf "$leads_to/bin/kiln" "$prefix/bin/.kiln.new"
    mv -f "$prefix/bin/.kiln.new" "$link"
}

is_running() {
    for program in /proc/[0-9]*/exe; do
        if [ "$program" -ef "$1/bin/kiln" ]; then return 0; fi
    done
    return 1
}

# Keeps the new version, the one before it, and any that is running, whose workers start from its folder.
remove_old_versions() {
    for folder in "$home"/versions/*; do
        [ "$folder" = "$new" ] || [ "$folder" = "$current" ] || is_running "$folder" || mv "$folder" "$work/"
    done
}

install_kiln() {
    target=$(uname -s | tr '[:upper:]' '[:lower:]')-$(uname -m)
    take_turn
    find_current
    [ -n "$current" ] || [ ! -e "$link" ] || fail "$link is another program: move it, or choose another --prefix"
    find_kept
    [ -n "$new" ] || unpack_release
    try_new
    switch_to_new
    [ "$new" = "$current" ] || remove_old_versions

    say "Installed Kiln $version as $link"
    say
    "$link" doctor || :
    if ! [ "$(command -v kiln)" -ef "$link" ]; then
        say
        say "To run it as \`kiln\`, put this line in your shell's profile:"
        say "    export PATH='$(say "$prefix/bin" | sed "s/'/'\\\\''/g")':\"\$PATH\""
    fi
}

uninstall_kiln() {
    if [ ! -d "$home" ]; then
        say "Kiln is not installed in $prefix."
        return
    fi
    take_turn
    find_current
    [ -z "$current" ] || rm -f "$link"
    rm -f "$prefix/bin/.kiln.new"
    [ ! -d "$home/versions" ] || mv "$home/versions" "$work/"
    say "Removed Kiln from $prefix. Models were left where they are."
}

{
    set -eu
    read_options "$@"
    "$action" </dev/null
}
