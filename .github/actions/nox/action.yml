name: Set up nox
description: Python 3.11 and nox
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version: "3.11"
    - run: python -m pip install nox
      shell: bash
