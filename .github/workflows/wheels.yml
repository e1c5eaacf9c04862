# Builds each wheel on a machine of its kind, and runs the chosen tests on it there.
name: Wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { platform: linux-x86_64, machine: ubuntu-24.04 }
          - { platform: linux-arm64, machine: ubuntu-24.04-arm }
          - { platform: windows, machine: windows-2025 }
          - { platform: macos, machine: macos-15 }
    runs-on: ${{ matrix.machine }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    env:
      PYTHON: python
    steps:
      - name: Keep the files' own line endings
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Build and check
        run: scripts/wheels ${{ matrix.platform }}
      - name: Install
        run: |
          wheels=(dist/*.whl)
          python -m pip install "${wheels[0]}[cpu]" pyarrow -r requirements/test.txt
      - name: Test
        env:
          PYTHONSAFEPATH: "1" # The wheel's code, and not the checkout's.
        run: python -m pytest --numprocesses auto --basetemp "$RUNNER_TEMP/Zoë 日本" @tests/wheels/chosen.txt
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.platform }}
          path: dist/*.whl
