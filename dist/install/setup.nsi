; setup.exe: installs Kiln for one user. `setup.exe /S [/D=FOLDER]` and `uninstall.exe /S` show nothing.
;
; It only checks and unpacks itself. The unpacked kiln.exe does the rest, as it does for install.ps1: see dist/setup.
; The builder defines VERSION and perhaps SIGN, and puts the files in $KILN_SCRATCH/files.

Target amd64-unicode
Name "Kiln ${VERSION}"
BrandingText " "
OutFile "$%KILN_SCRATCH%/kiln-setup.exe"
RequestExecutionLevel user
ManifestDPIAware true
InstallDir "$LOCALAPPDATA\Programs\Kiln"
InstallDirRegKey HKCU "Software\Microsoft\Windows\CurrentVersion\Uninstall\Kiln" InstallLocation
CRCCheck force
AllowSkipFiles off
; The files' dates would make each build differ.
SetDateSave off
ShowInstDetails show
ShowUninstDetails show

!ifdef SIGN
    !uninstfinalize 'sh -c "$KILN_SIGN" sh "%1"' = 0
!endif

Page directory
Page instfiles
UninstPage uninstConfirm
UninstPage instfiles

; Runs `kiln setup`, shows what it prints, and fails if it does. The dot keeps a last backslash from escaping the quote.
!macro KilnSetup PROGRAM ARGUMENTS
    nsExec::ExecToLog '"${PROGRAM}" setup ${ARGUMENTS} --prefix "$INSTDIR\."'
    Pop $0
    SetDetailsPrint textonly
    StrCmp $0 0 +3
    SetErrorLevel 1
    Abort "That failed. The details say why."
!macroend

Section
    InitPluginsDir
    SetDetailsPrint textonly
    SetOutPath "$PLUGINSDIR\files"
    File /r "$%KILN_SCRATCH%/files/*"
    WriteUninstaller "$PLUGINSDIR\uninstall.exe"
    ; Windows cannot remove a program's current folder.
    SetOutPath "$TEMP"
    SetDetailsPrint both
    !insertmacro KilnSetup "$PLUGINSDIR\files\bin\kiln.exe" 'install --uninstaller "$PLUGINSDIR\uninstall.exe"'
SectionEnd

Section Uninstall
    InitPluginsDir
    ; Nor can a program remove its own file.
    CopyFiles /SILENT "$INSTDIR\bin\kiln.exe" "$PLUGINSDIR\kiln.exe"
    !insertmacro KilnSetup "$PLUGINSDIR\kiln.exe" uninstall
SectionEnd
