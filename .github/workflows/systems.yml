name: Systems

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/run

  smoke:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15, windows-2025]
        python: ["3.14", "3.15"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install . pytest pytest-timeout pytest-xdist
      - run: pannier engine install && pannier doctor
        env:
          GITHUB_TOKEN: ${{ github.token }} # runners share their addresses' rate limit
      - run: python -m pytest packaging/smoke -n0 --service

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: docker build --tag pannier .
      - run: docker run --detach --init --name pannier --publish 127.0.0.1:11434:11434 --env PANNIER_API_KEYS=test pannier
      - run: curl --fail --retry 300 --retry-delay 5 --retry-all-errors --oauth2-bearer test http://127.0.0.1:11434/api/tags
      - if: always()
        run: docker logs pannier
