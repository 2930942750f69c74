#!/bin/sh
# Installs, upgrades, rolls back or removes Kiln for Linux. It needs no root.
#
# Each version is verified, unpacked and tried in a folder of its own under PREFIX/lib/kiln/versions.
# One rename of the link PREFIX/lib/kiln/current then switches to it, so whatever stops this script
# leaves the old version or the new one. Nothing runs before the last line: a cut download is harmless.
#
# shellcheck disable=SC3013 # `test -ef` is in POSIX 2024, and long before in dash and BusyBox.

# The builder fills these in.
built_version=''
release_url=''
release_key=''

# Beside bin/kiln, these get a link in the prefix, where man and the shells look for them.
manuals='share/man/man1/kiln.1 share/bash-completion/completions/kiln share/zsh/site-functions/_kiln
    share/fish/vendor_completions.d/kiln.fish'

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

# Makes a folder and its parents, and lists the new ones in $made.
make_folder() {
    [ -z "$1" ] || [ -d "$1" ] && return
    make_folder "${1%/*}" && mkdir -p "$1" || return
    made="$made$1
"
}

# Notes for --uninstall what make_folder has made.
note_folders() {
    printf '%s' "$made" >>"$home/folders" && made=''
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
        { make_folder "$home" && mkdir -p "$work"; } || fail "cannot write to $home: choose another --prefix"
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
            # No -T: some builds of BusyBox crash on it.
            wget -q -O "$work/$1" -- "${from%/}/$1"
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

check_signature() {
    [ -n "$release_key" ] || return 0
    if has minisign; then
        get SHA256SUMS.minisig
        minisign -V -q -P "$release_key" -m "$work/SHA256SUMS" ||
            fail "SHA256SUMS in $from does not have Kiln's signature; nothing was changed"
    else
        say "The release is signed, but checking that needs minisign. Only the checksum is checked."
    fi
}

# Sets $archive and $expected to the name and checksum that the release lists for this machine, if any.
find_archive() {
    find_release
    get SHA256SUMS
    check_signature
    # Windows may have left a byte order mark, carriage returns and asterisks.
    LC_ALL=C tr -d '\357\273\277\r*' <"$work/SHA256SUMS" >"$work/sums"
    while read -r hash name || [ -n "$hash" ]; do
        # shellcheck disable=SC2254 # Without --version, any version matches.
        case $name in
        */*) ;;
        kiln-${version:-*}-$target.tar.gz) archive=$name expected=$(say "$hash" | tr A-F a-f) ;;
        esac
    done <"$work/sums"
}

# Gets, verifies and unpacks the archive, and sets $new to its folder.
unpack_archive() {
    get "$archive"
    found=$(sha256 <"$work/$archive")
    [ "${found%% *}" = "$expected" ] ||
        fail "$archive is cut or corrupt: its checksum is not the one in SHA256SUMS; nothing was changed"
    (cd "$work" && tar -xzf "./$archive") || fail "cannot unpack $archive (is the disk full?); nothing was changed"
    rm -f "$work/$archive"

    new=$work/${archive%.tar.gz}
    version=${archive#kiln-}
    version=${version%"-$target.tar.gz"}
    # Against a power cut soon after the switch. POSIX has no way to ask for this, so it may fail.
    find "$new" -exec sync {} + 2>/dev/null || :
}

# Sets $new to the version to install: a kept one, unless the release's place was named and has that version too.
find_new() {
    new='' archive=''
    for folder in "$home/versions/$version"_*; do
        if [ -n "$version" ] && [ -d "$folder" ]; then new=$folder; fi
    done
    if [ -z "$new" ] || [ -n "$from" ]; then find_archive; fi
    [ -z "$archive" ] || unpack_archive
    [ -n "$new" ] || fail "SHA256SUMS in $from lists no kiln-${version:-VERSION}-$target.tar.gz"
}

# Runs the new version where it lies. Where no variant of it works, it must not replace a version that does.
try_new() {
    "$new/bin/kiln" --version >/dev/null || fail "version $version does not start here; nothing was changed"
    if [ -n "$current" ] && ! diagnosis=$("$new/bin/kiln" doctor 2>&1) && "$link" doctor >/dev/null 2>&1; then
        say "$diagnosis" >&2
        fail "no variant of version $version works here; nothing was changed"
    fi
}

# Makes PREFIX/$1 a link to that file of whichever version is current.
expose() {
    make_folder "$prefix/${1%/*}" && note_folders || return
    # A relative link lets the prefix be moved, but is wrong where a folder on the way is itself a link.
    up=$(say "${1%/*}" | sed 's|[^/][^/]*|..|g')
    [ "$prefix/${1%/*}/$up" -ef "$prefix/" ] || up=$prefix
    ln -sf "$up/lib/kiln/current/$1" "$prefix/${1%/*}/.kiln.new" && mv -f "$prefix/${1%/*}/.kiln.new" "$prefix/$1"
}

# Removes PREFIX/$1 if it is a link to the current version's file, or to nothing.
conceal() {
    if [ ! -e "$prefix/$1" ] || [ "$prefix/$1" -ef "$home/current/$1" ]; then rm -f "$prefix/$1"; fi
    rm -f "$prefix/${1%/*}/.kiln.new"
}

switch_to_new() {
    make_folder "$home/versions"
    note_folders
    case $new in "$work"/*)
        placed=$home/versions/${version}_$(date -u +%Y%m%d%H%M%S)_$$
        mv "$new" "$placed"
        new=$placed
        ;;
    esac
    # Moving a link into the folder replaces its namesake in one step. Moving it onto that would follow it.
    ln -s "versions/${new##*/}" "$work/current"
    mv -f "$work/current" "$home/"

    # These change only at the first install, or from and to version 0.1.0, which has no manuals and no `current`.
    [ "$link" -ef "$new/bin/kiln" ] || expose bin/kiln || fail "cannot write $link: choose another --prefix"
    for manual in $manuals; do
        if [ ! -e "$new/$manual" ]; then
            conceal "$manual"
        elif [ ! -e "$prefix/$manual" ]; then
            expose "$manual" || say "Left out $prefix/$manual."
        fi
    done
}

is_running() { grep -qsF "/versions/${1##*/}/" /proc/[0-9]*/maps; }

# Keeps the new version, the one before it, and any that is running, whose workers start from its folder.
remove_old_versions() {
    before=$current latest=0
    # Where the current version was installed again, the one before it is the latest other.
    case $current in "$home/versions/$version"_*)
        before=''
        for folder in "$home"/versions/*_*_*; do
            name=${folder##*/} && moment=${name#*_} && moment=${moment%_*}
            if [ "${name%%_*}" != "$version" ] && [ "$moment" -ge "$latest" ]; then before=$folder latest=$moment; fi
        done
        ;;
    esac
    for folder in "$home"/versions/*; do
        [ "$folder" = "$new" ] || [ "$folder" = "$before" ] || is_running "$folder" || mv "$folder" "$work/"
    done
}

install_kiln() {
    target=$(uname -s | tr '[:upper:]' '[:lower:]')-$(uname -m)
    take_turn
    find_current
    [ -n "$current" ] || [ ! -e "$link" ] || fail "$link is another program: move it, or choose another --prefix"
    find_new
    try_new
    switch_to_new
    remove_old_versions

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
    for file in bin/kiln $manuals; do conceal "$file"; done
    rm -f "$home/current"
    [ ! -d "$home/versions" ] || mv "$home/versions" "$work/"
    say "Removed Kiln from $prefix. Models were left where they are. Stop any kiln that is still running."
}

{
    set -eu
    read_options "$@"
    "$action" </dev/null
}
