# A tag makes a release; a run by hand stops short of publishing. docs/building.md explains the jobs and settings.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: 1.95.0
  TARGETS: --target linux-x86_64 --target windows-x86_64 --target linux-aarch64

jobs:
  plan:
    runs-on: ubuntu-24.04
    outputs:
      jobs: ${{ steps.plan.outputs.jobs }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install --profile minimal "$RUSTUP_TOOLCHAIN"
      - id: plan
        shell: bash
        run: echo "$TARGETS" | xargs cargo xtask plan --json | jq -r '"jobs=\(.jobs)"' >>"$GITHUB_OUTPUT"

  shard:
    needs: plan
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.program && vars.KILN_CPU_RUNNER || 'ubuntu-24.04' }}
    strategy:
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.jobs) }}
    env:
      SELECTION: ${{ matrix.selection }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install --profile minimal "$RUSTUP_TOOLCHAIN" && .ci/run packages
      - run: echo "$SELECTION" | xargs cargo xtask shard --out shard ${{ matrix.program && '--program' || '' }}
      - uses: actions/upload-artifact@v4
        with: { name: "shard-${{ matrix.name }}", path: shard }
      - if: vars.KILN_GPUS && matrix.target == 'linux-x86_64'
        env:
          GPUS: ${{ join(fromJSON(vars.KILN_GPUS || '[]'), ' ') }}
        run: for gpu in $GPUS; do echo "$SELECTION" | xargs cargo xtask kit --arch "$gpu" --out kits; done
      - uses: actions/upload-artifact@v4
        with: { name: "kits-${{ matrix.name }}", path: kits, if-no-files-found: ignore }

  gpu:
    needs: shard
    if: vars.KILN_GPUS
    runs-on: [self-hosted, "${{ matrix.gpu }}"]
    strategy:
      matrix:
        gpu: ${{ fromJSON(vars.KILN_GPUS || '["none"]') }}
    steps:
      - uses: actions/download-artifact@v4
        with: { pattern: kits-*, path: "${{ runner.temp }}/kits" }
      - working-directory: ${{ runner.temp }}/kits
        env:
          KIT: kiln-smoke-kit-${{ matrix.gpu }}
        run: for shard in *; do tar -xzf "$shard/$KIT.tar.gz" -C "$shard"; "$shard/$KIT/run" --out "$shard/evidence.json"; done
      - uses: actions/upload-artifact@v4
        with: { name: "shard-evidence-${{ matrix.gpu }}", path: "${{ runner.temp }}/kits/*/evidence.json" }

  publish:
    needs: [shard, gpu]
    # Without GPU runners, that job is skipped.
    if: ${{ !cancelled() && needs.shard.result == 'success' && needs.gpu.result != 'failure' }}
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install --profile minimal "$RUSTUP_TOOLCHAIN" && .ci/run packages
      - uses: actions/download-artifact@v4
        with: { pattern: shard-*, path: shards }
      - env:
          KEY: ${{ secrets.KILN_SIGN_KEY }}
          KILN_SIGN_PASSWORD: ${{ secrets.KILN_SIGN_PASSWORD }}
        run: |
          [ -z "$KEY" ] || { export KILN_SIGN_KEY=$RUNNER_TEMP/key && echo "$KEY" >"$KILN_SIGN_KEY"; }
          echo "$TARGETS" | xargs cargo xtask package --release --shards shards
      - uses: actions/upload-artifact@v4
        with: { name: release, path: target/dist }
      - if: github.ref_type == 'tag'
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" target/dist/* --verify-tag --notes-file CHANGELOG.md
