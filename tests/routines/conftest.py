from functools import partial

import pytest

import support


@pytest.fixture(params=support.BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def checks_on(backend):
    return partial(support.checks_on, variant=backend)
