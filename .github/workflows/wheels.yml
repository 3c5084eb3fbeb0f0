# Builds and tests wheels for Linux, Windows and macOS. A published release sends them to PyPI.
name: Wheels

on:
  workflow_dispatch:
  release:
    types: [published]

permissions:
  contents: read

jobs:
  source:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v5
        with:
          name: dist-source
          path: dist/*.tar.gz

  wheels:
    needs: source
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/download-artifact@v6
        with:
          name: dist-source
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      # From the archive, so that a file missing from it fails here.
      - shell: bash
        run: |
          python -m pip install "cibuildwheel~=3.2"
          python -m cibuildwheel ./mixprec-*.tar.gz
      - uses: actions/upload-artifact@v5
        with:
          name: dist-${{ matrix.os }}
          path: wheelhouse/*.whl

  publish:
    if: github.event_name == 'release'
    needs: wheels
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write # PyPI's trusted publishing
    steps:
      - uses: actions/download-artifact@v6
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
