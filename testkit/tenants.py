"""API keys for tests that need tenants. The key of the tenant `a` is `sk-a`."""

import json


def build_auth_config(directory, sections=None, **tenants):
    """Return a router config with one key per tenant. Values are the key's other fields."""
    keys = [{"tenant": name, "key": f"sk-{name}", **fields} for name, fields in tenants.items()]
    path = directory / "keys.yaml"
    path.write_text(json.dumps({"keys": keys}))
    return {"auth": {"apiKeysFile": str(path)}, **(sections or {})}


def get_auth_headers(tenant):
    return {"Authorization": f"Bearer sk-{tenant}"}
