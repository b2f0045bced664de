name: History
on:
  push:
    branches: [main]
permissions:
  contents: read
# One at a time, so that each run starts from the history that the last one kept.
concurrency: history

jobs:
  track:
    runs-on: ${{ matrix.target.runner }}
    timeout-minutes: 120
    strategy:
      matrix:
        # A device here must also be in `devices` under [tool.gradgauge].
        target:
          - { device: cpu, runner: ubuntu-latest }
          - { device: npu-standin, runner: ubuntu-latest }
        shard: [1, 2]
    env:
      GRADGAUGE_MACHINE: ${{ matrix.target.runner }}
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
      - uses: ./.github/actions/nox
      - run: nox -s restore
      # The last ten commits, less those that have results.
      - run: nox -s track -- "HEAD -n 10" ${{ matrix.target.device }} ${{ matrix.shard }}/2
      - uses: actions/upload-artifact@v7
        with:
          name: history-${{ matrix.target.device }}-${{ matrix.shard }}
          path: reports/history

  pairs:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    env:
      GRADGAUGE_MACHINE: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
      - uses: ./.github/actions/nox
      - run: nox -s restore
      # The gate between each of the last ten commits and its parent, unless that is recorded.
      - run: nox -s pairs -- 10
      - uses: actions/upload-artifact@v7
        with:
          name: history-pairs
          path: reports/history

  publish:
    needs: [track, pairs]
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: write
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    env:
      GIT_AUTHOR_NAME: github-actions[bot]
      GIT_AUTHOR_EMAIL: 41898282+github-actions[bot]@users.noreply.github.com
      GIT_COMMITTER_NAME: github-actions[bot]
      GIT_COMMITTER_EMAIL: 41898282+github-actions[bot]@users.noreply.github.com
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
      - uses: ./.github/actions/nox
      - uses: actions/download-artifact@v8
        with:
          pattern: history-*
          path: reports/shards
      - run: nox -s restore
      - run: nox -s publish -- reports/shards/*
      - run: nox -s keep
      - uses: actions/upload-pages-artifact@v5
        with:
          path: reports/site
      - id: deploy
        uses: actions/deploy-pages@v5
