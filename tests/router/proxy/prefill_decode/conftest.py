from functools import partial

import pytest

from testkit import disaggregated


@pytest.fixture
def deploy(engines, routers):
    return partial(disaggregated.deploy_disaggregated, engines, routers)
