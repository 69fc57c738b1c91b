import json

import pytest

from testkit.valkey import Valkey


@pytest.fixture
def valkey(tmp_path):
    with Valkey(tmp_path) as server:
        yield server


@pytest.fixture
def auth(tmp_path):
    """The `auth` section for the tenants a, b and c. Each tenant's API key is its name."""
    keys = tmp_path / "keys.yaml"
    keys.write_text(json.dumps({"keys": [{"tenant": name, "key": name} for name in "abc"]}))
    return {"apiKeysFile": str(keys)}
