# This runs a pull request's code, so it gets a read-only token and hosted runners only.
name: Pull request
on: pull_request
permissions:
  contents: read
concurrency:
  group: pull-request-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    uses: ./.github/workflows/tests.yml

  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        device: [cpu, npu-standin]
        shard: [1, 2]
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 2
          persist-credentials: false
      - uses: ./.github/actions/nox
      # HEAD is the pull request merged into its base, which is HEAD's first parent.
      - run: nox -s gate -- HEAD^1 HEAD --device ${{ matrix.device }} --shard ${{ matrix.shard }}/2
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: gate-${{ matrix.device }}-${{ matrix.shard }}
          path: reports/compare

  verdict:
    needs: gate
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: ./.github/actions/nox
      - uses: actions/download-artifact@v8
        with:
          pattern: gate-*
          path: reports/shards
      - run: nox -s verdict -- reports/shards/*
      - name: Fail if a shard did
        if: ${{ needs.gate.result != 'success' }}
        run: exit 1
