name: Set up nox
description: Python 3.11, nox and torch's CPU build, in one environment for all of a job's sessions
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.11"
    # uv finds torch's CPU build. The usual one takes 5 GB of the runner's 14.
    - run: |
        python -m pip install nox uv
        uv pip install --system --torch-backend=cpu "torch==$(jq -r .matrix.req.torch asv.conf.json)"
        printf '%s\n' GRADGAUGE_ONE_ENVIRONMENT=1 PIP_NO_CACHE_DIR=1 >> "$GITHUB_ENV"
      shell: bash
