"""A real model returns the same greedy responses through the router as directly.

`make test-engine` installs the engine, `transformers serve`, and runs this on the CPU.
"""

import openai
import pytest

from testkit.processes import fetch_url, reserve_ports, run_server
from testkit.tools import TOOLS_DIRECTORY

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ("What is the capital of France?", "Écris « bonjour » trois fois. 🙂")
pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def engine_url():
    [port] = reserve_ports(1)
    program = TOOLS_DIRECTORY / "transformers" / "bin" / "transformers"
    command = [program, "serve", MODEL, "--device=cpu", "--host=127.0.0.1", f"--port={port}"]
    with run_server(command, port, lambda url: fetch_url(f"{url}/health"), timeout=600) as engine:
        yield engine.url


async def send_chat(url, question, stream):
    """Return the response text, and the output token count if the response is unary."""
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as sdk:
        response = await sdk.chat.completions.create(
            model=MODEL,
            messages=[{"role": "user", "content": question}],
            temperature=0,
            max_tokens=24,
            stream=stream,
        )
        if not stream:
            return response.choices[0].message.content, response.usage.completion_tokens
        return "".join(
            [c.choices[0].delta.content or "" async for c in response if c.choices]
        ), None


@pytest.mark.parametrize("stream", [False, True], ids=["unary", "streamed"])
@pytest.mark.parametrize("question", QUESTIONS, ids=["ascii", "unicode"])
async def test_greedy_responses_equal_direct_responses(routers, engine_url, question, stream):
    router = await routers.spawn("serve", "--backend", engine_url)
    direct = await send_chat(engine_url, question, stream)
    assert direct[0].strip()
    assert await send_chat(router.url, question, stream) == direct
    _, tokens = await send_chat(engine_url, question, stream=False)
    assert await router.get_metric("kthena_router_tokens_total", token_type="output") == tokens
