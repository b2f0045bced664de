name: Tests
on:
  push:
    branches: [main]
  workflow_call:
permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        # Apart, because torch-npu without CANN breaks a bare `import torch`.
        sessions: [lint tests, npu]
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: ./.github/actions/nox
      - run: nox -s ${{ matrix.sessions }}
