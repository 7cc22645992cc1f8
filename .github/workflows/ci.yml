name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  RUSTUP_TOOLCHAIN: "1.94.0"
  MODEL: HuggingFaceTB/SmolLM2-135M-Instruct

jobs:
  linux:
    runs-on: ubuntu-24.04
    # Debian has Chromium as a plain package. The agents' check makes a network namespace, which needs the options.
    container:
      image: node:20-bookworm
      options: --security-opt seccomp=unconfined --security-opt apparmor=unconfined
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: apt-get update && apt-get install --yes python3-venv python3-dev iproute2
      - uses: dtolnay/rust-toolchain@1.94.0
        with:
          components: clippy, rustfmt
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          generate-run-shell: false
      # The peers are built for the processor at hand, which differs between runners, so they are not cached.
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cargo/registry
            ~/.cache/hf2q-dev/target
          key: linux-${{ hashFiles('Cargo.lock') }}
      - run: .ci/run
      - run: CARGO_TARGET_DIR=~/.cache/hf2q-dev/target cargo xtask dist
      - uses: actions/upload-artifact@v4
        with:
          name: hf2q-linux
          path: dist

  apple-silicon:
    strategy:
      fail-fast: false
      matrix:
        system: [macos-15, macos-26]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: dtolnay/rust-toolchain@1.94.0
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cargo/registry
            target
          key: ${{ matrix.system }}-${{ hashFiles('Cargo.lock') }}
      - run: cargo test --workspace --locked
      - name: Every kernel through Apple's compiler, and the GPU's tests on Metal
        run: cargo test --workspace --locked --tests -- --ignored
      - run: cargo xtask dist
      - run: target/release/hf2q doctor --report report.json
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report-${{ matrix.system }}
          path: report.json
      - name: A real model on Metal and on NEON, against the interpreter
        run: |
          for device in gpu cpu; do
            target/release/hf2q parity "$MODEL:f32" --prompt 'The sky is blue because' --device "$device"
          done
      - name: A quantized real model on Metal, with the fast kernels
        run: |
          head -c 6000 LICENSE-APACHE >text.txt
          target/release/hf2q eval "$MODEL:q8_0" --base "$MODEL:f32" --text text.txt --device gpu --json | tee eval.json
          jq --exit-status '.kl_mean < 0.01' eval.json
          target/release/hf2q bench "$MODEL:q8_0" --device gpu --profile --json | tee bench.json
          jq --exit-status '.device | contains("Metal") and contains("weights in place")' bench.json
          jq --exit-status '[.prefill_profile[].name | split(" ")[0]] | contains(["matmul_matrix", "flash_attention"])' bench.json
          jq --exit-status '.gpu.details.replaced == []' report.json
      - uses: actions/upload-artifact@v4
        # What is built on the older system runs on both.
        if: matrix.system == 'macos-15'
        with:
          name: hf2q-macos
          path: dist

  windows:
    runs-on: windows-2025
    timeout-minutes: 120
    defaults:
      run:
        shell: bash
    steps:
      # Tests compare files of the checkout byte for byte.
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: dtolnay/rust-toolchain@1.94.0
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cargo/registry
            target
          key: windows-${{ hashFiles('Cargo.lock') }}
      - run: cargo test --workspace --locked
      - run: cargo xtask dist
      - name: A real model on the CPU, against the interpreter
        run: target/release/hf2q parity "$MODEL:f32" --prompt 'The sky is blue because' --device cpu
      - uses: actions/upload-artifact@v4
        with:
          name: hf2q-windows
          path: dist

  release:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: [linux, apple-silicon, windows]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: hf2q-*
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --verify-tag --notes 'See CHANGELOG.md.'
        env:
          GH_TOKEN: ${{ github.token }}
