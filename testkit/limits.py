"""Builders for rate limits and requests. Units are long, so that refill does not affect counts."""

from testkit.wait import wait_until


def build_rate_limit(inputs=None, outputs=None, requests=None, in_flight=None, **extra_fields):
    amounts = {"inputTokensPerUnit": inputs, "outputTokensPerUnit": outputs}
    amounts |= {"requestsPerUnit": requests, "maxInFlight": in_flight}
    return {
        "rateLimit": {name: amount for name, amount in amounts.items() if amount}
        | {"unit": "month"}
        | extra_fields
    }


def build_global_config(valkey):
    return {"global": {"redis": {"address": valkey.address}}}


async def send_completion(router, key="a", inputs=1, outputs=1, model="demo"):
    body = {"model": model, "prompt": "four" * inputs, "max_tokens": outputs}
    return await router.post("/v1/completions", body, headers={"x-api-key": key})


async def get_remaining_input(router, key="a", model="demo"):
    """Read the remaining input with a request that exceeds any limit, and so spends nothing."""
    response = await send_completion(router, key, 20_000, model=model)
    assert response.status == 429
    return int(response.headers["x-ratelimit-remaining-tokens"])


def get_stored_input(valkey, key):
    with valkey.create_client() as client:
        level = client.hget(key, "input")
    return None if level is None else int(float(level))


async def wait_for_store_up_gauge(router, up):
    async def has_expected_state():
        return await router.get_metric("inferlane_rate_limit_store_up") == up

    await wait_until(has_expected_state)


async def wait_until_cached(router, tenant, input_level):
    """Wait for the router's cached balance. `get_tenant_limiter` would itself load it."""
    tenants = router.app.limiters._tenants
    await wait_until(
        lambda: tenant in tenants and int(tenants[tenant].get_levels()[0]) == input_level
    )


async def wait_for_replica_count(router, count):
    servers = router.app.limiters._servers._servers.values()
    await wait_until(lambda: [s.session.status.replica_count for s in servers] == [count])
