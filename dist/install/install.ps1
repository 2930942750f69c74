<#
.SYNOPSIS
Installs, upgrades, rolls back or removes Kiln for Windows. It needs no administrator.

.DESCRIPTION
This script only fetches, verifies and unpacks. The unpacked kiln.exe then copies itself beside the old version, tries
the copy and switches to it, so whatever stops either of them leaves the old version or the new one.

.PARAMETER Prefix
Install PREFIX\bin\kiln.exe and PREFIX\lib\kiln. The default is %LOCALAPPDATA%\Programs\Kiln.

.PARAMETER From
The folder or address that holds the archive and SHA256SUMS.

.PARAMETER Version
Install, or go back to, this version.

.PARAMETER Uninstall
Remove Kiln from the prefix. Models stay.
#>
[CmdletBinding(PositionalBinding = $false)]
param([string]$Prefix, [string]$From, [string]$Version, [switch]$Uninstall)

# All is one block, so a cut download does nothing, and `irm | iex` leaves no function or preference behind.
& {
# The builder fills these in.
$built_version = ''
$release_url = ''
$release_key = ''

$ErrorActionPreference = 'Stop'
$target = 'windows-x86_64'

function Resolve-Folder([string]$Path) {
    $ExecutionContext.SessionState.Path.GetUnresolvedProviderPathFromPSPath($Path)
}

# The release's place: the option, the folder of this script, or the release's address.
function Find-Release {
    $wanted = if ($Version) { $Version } else { $built_version }
    if (-not $From -and $PSScriptRoot -and [IO.File]::Exists("$PSScriptRoot\kiln-$wanted-$target.zip")) {
        return $PSScriptRoot
    }
    $place = if ($From) { $From } else { $release_url }
    if (-not $place) { throw 'say with -From which folder or address holds the release' }
    $place.Replace('{version}', $wanted)
}

# Copies one file of the release into the work folder, and returns its path there.
function Get-ReleaseFile([string]$Place, [string]$Name) {
    $file = "$work\$Name"
    try {
        if ($Place -like '*://*') {
            # Windows PowerShell may start without TLS 1.2. Zero leaves the choice to the system.
            if ([Net.ServicePointManager]::SecurityProtocol -ne 0) {
                [Net.ServicePointManager]::SecurityProtocol = [Net.ServicePointManager]::SecurityProtocol -bor 'Tls12'
            }
            (New-Object Net.WebClient).DownloadFile("$($Place.TrimEnd('/'))/$Name", $file)
        } else {
            [IO.File]::Copy("$(Resolve-Folder $Place)\$Name", $file)
        }
    } catch {
        throw "cannot get $Name from ${Place}: $($_.Exception.GetBaseException().Message) Nothing was changed"
    }
    $file
}

function Confirm-Signature([string]$Place, [string]$Sums) {
    if (-not $release_key) { return }
    if (-not (Get-Command minisign -ErrorAction SilentlyContinue)) {
        Write-Host 'The release is signed, but checking that needs minisign. Only the checksum is checked.'
        return
    }
    $null = Get-ReleaseFile $Place SHA256SUMS.minisig
    minisign -V -q -P $release_key -m $Sums | Out-Host
    if ($LASTEXITCODE) { throw "SHA256SUMS in $Place does not have Kiln's signature; nothing was changed" }
}

# The program of the version asked for, if that is still kept.
function Find-Kept {
    $list = "$Prefix\lib\kiln\current.txt"
    if (-not $Version -or -not [IO.File]::Exists($list)) { return }
    foreach ($folder in [IO.File]::ReadAllLines($list) -like "${Version}_*") {
        return "$Prefix\lib\kiln\versions\$folder\bin\kiln.exe"
    }
}

# The program to install: a kept one, unless the release's place was named and has that version too.
function Get-Program {
    $kept = Find-Kept
    if ($kept -and -not $From) { return $kept }

    $place = Find-Release
    $sums = Get-ReleaseFile $place SHA256SUMS
    Confirm-Signature $place $sums
    $wanted = if ($Version) { [regex]::Escape($Version) } else { '[\w.+-]+' }
    $listed = @([IO.File]::ReadAllLines($sums) -match "^\w+ +\*?kiln-$wanted-$target\.zip$")
    if (-not $listed -and $kept) { return $kept }
    if (-not $listed) { throw "SHA256SUMS in $place lists no kiln-$(if ($Version) { $Version } else { 'VERSION' })-$target.zip" }

    $expected, $name = $listed[-1] -split ' +\*?'
    $archive = Get-ReleaseFile $place $name
    if ((Get-FileHash -LiteralPath $archive -Algorithm SHA256).Hash -ne $expected) {
        throw "$name is cut or corrupt: its checksum is not the one in SHA256SUMS; nothing was changed"
    }
    Add-Type -AssemblyName System.IO.Compression.FileSystem
    try {
        [IO.Compression.ZipFile]::ExtractToDirectory($archive, $work)
    } catch {
        throw "cannot unpack ${name}: $($_.Exception.GetBaseException().Message) Nothing was changed"
    }
    "$work\$([IO.Path]::GetFileNameWithoutExtension($name))\bin\kiln.exe"
}

# Runs `kiln setup`. The dot keeps a last backslash from escaping the quote that Windows PowerShell adds.
function Invoke-Setup([string]$Program, [string]$Action) {
    & $Program setup $Action --prefix "$Prefix\."
    if ($LASTEXITCODE) { throw "cannot $Action Kiln: kiln.exe ended with status $LASTEXITCODE" }
}

function Install-Kiln {
    Invoke-Setup (Get-Program) install
    # For the terminal that this was pasted into.
    if ($env:Path -split ';' -notcontains "$Prefix\bin") { $env:Path = "$Prefix\bin;$env:Path" }
}

function Uninstall-Kiln {
    if (-not [IO.File]::Exists("$Prefix\lib\kiln\made.json")) {
        Write-Host "Kiln is not installed in $Prefix."
        return
    }
    if (-not [IO.File]::Exists("$Prefix\bin\kiln.exe")) {
        throw "an installer was stopped in ${Prefix}: install again, and then uninstall"
    }
    # A program cannot remove its own file, so a copy does.
    [IO.File]::Copy("$Prefix\bin\kiln.exe", "$work\kiln.exe")
    Invoke-Setup "$work\kiln.exe" uninstall
}

$work = Join-Path ([IO.Path]::GetTempPath()) "kiln-$([IO.Path]::GetRandomFileName())"
try {
    $Version = $Version -replace '^v'
    if ($Version -match '[^0-9A-Za-z.+-]') { throw "$Version is no version" }
    $Prefix = if ($Prefix) { (Resolve-Folder $Prefix).TrimEnd('\') } else { "$env:LOCALAPPDATA\Programs\Kiln" }
    $null = [IO.Directory]::CreateDirectory($work)
    if ($Uninstall) { Uninstall-Kiln } else { Install-Kiln }
} catch {
    # Under `iex`, exit would close the user's terminal.
    if (-not $PSCommandPath) { throw }
    [Console]::Error.WriteLine("install.ps1: $($_.Exception.Message)")
    exit 1
} finally {
    Remove-Item -LiteralPath $work -Recurse -Force -ErrorAction SilentlyContinue
}
}
