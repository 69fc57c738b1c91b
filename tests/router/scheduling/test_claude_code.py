"""Claude Code opens each turn with a system block that changes, and that vLLM drops."""

from testkit.router import build_backend_manifests, build_chat_body


async def test_every_turn_returns_to_the_pod_that_has_its_cache(engines, routers):
    first = await engines.start("127.0.0.2")
    pods = [first, *[await engines.start(f"127.0.0.{n}", first.port) for n in (3, 4)]]
    router = await routers.start(*build_backend_manifests("demo", *pods))
    cached_token_counts = []
    for turn in range(10):
        texts = f"x-anthropic-billing-header: cch={turn}", "Be brief. " * 4000
        system = [{"type": "text", "text": text} for text in texts]
        response = await router.post("/v1/messages", build_chat_body(max_tokens=1, system=system))
        cached_token_counts.append(response.json["usage"]["cache_read_input_tokens"])
    assert min(cached_token_counts[1:]) > 9000
