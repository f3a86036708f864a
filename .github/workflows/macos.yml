name: macOS

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  metal:
    runs-on: macos-15
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install stable --profile minimal
      - name: Compile the shaders with Apple's compiler
        run: |
          mkdir "$RUNNER_TEMP/msl"
          MSL_DIRECTORY="$RUNNER_TEMP/msl" cargo +stable test --locked --lib every_shader_becomes_msl
          for shader in "$RUNNER_TEMP"/msl/*.metal; do
            xcrun -sdk macosx metal -c "$shader" -o "$shader.air"
          done
      - name: Compare the GPU's hashes with the CPU's
        run: cargo +stable test --locked --lib -- --ignored gpu_
      - run: cargo +stable run --locked -- doctor --runtime-only
