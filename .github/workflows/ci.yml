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
    runs-on: macos-15
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: dtolnay/rust-toolchain@1.94.0
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cargo/registry
            target
          key: macos-${{ hashFiles('Cargo.lock') }}
      - run: cargo test --workspace --locked
      - name: The GPU's tests, on Metal
        run: cargo test --workspace --locked --tests -- --ignored
      - run: cargo xtask dist
      - name: A real model on Metal and on NEON, against the interpreter
        run: |
          target/release/hf2q doctor
          for device in gpu cpu; do
            target/release/hf2q parity HuggingFaceTB/SmolLM2-135M-Instruct:f32 --prompt 'The sky is blue because' --device "$device"
          done
      - uses: actions/upload-artifact@v4
        with:
          name: hf2q-macos
          path: dist
