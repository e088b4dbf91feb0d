name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    container:
      image: python:3.14-bookworm
      # The Slurm lab makes namespaces and cgroups.
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-go@v5
        with: {go-version: "1.27", cache: false}
      - uses: mamba-org/setup-micromamba@v2
        with: {environment-name: ci, create-args: gcc=16}
      - run: git config --global --add safe.directory '*' && .ci/run
        shell: bash -el {0}
