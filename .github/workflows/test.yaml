name: test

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
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
          cache: pip
          cache-dependency-path: requirements.lock
      # The tests fetch etcd, kube-apiserver, Helm and Valkey with it.
      - uses: mamba-org/setup-micromamba@v2
      # And Prometheus with apt. The runner already has Chrome.
      - run: sudo apt-get update
      - run: make test

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - run: docker build --tag inferlane .
      - run: docker run --rm --read-only inferlane crds > /dev/null
      - run: docker run --detach --read-only --publish 127.0.0.1:8080:8080 inferlane demo --host=0.0.0.0
      - run: >-
          curl --retry 20 --retry-all-errors --retry-delay 1 --fail 127.0.0.1:8080/v1/completions
          --json '{"model": "demo", "prompt": "Hi", "stream": true}' | grep -F '[DONE]'
