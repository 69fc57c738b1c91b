"""Common load generators for vLLM work through the router, on a real engine."""

import asyncio
import json
import shutil

import pytest

from testkit.tools import TOOLS_DIRECTORY

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.timeout(900)


@pytest.fixture
async def router(routers, real_engine):
    return await routers.spawn("serve", "--backend", real_engine)


async def run_command(*command, cwd):
    process = await asyncio.create_subprocess_exec(*map(str, command), cwd=cwd)
    assert await process.wait() == 0


async def test_guidellm_completes_all_requests(router, tmp_path):
    await run_command(
        *(TOOLS_DIRECTORY / "transformers" / "bin" / "guidellm", "run", "--disable-progress"),
        *("--backend", f"kind=openai_http,target={router.url}", "--profile", "kind=synchronous"),
        *("--tokenizer", f"kind=hf_auto,model={TOKENIZER}"),
        *("--data", "kind=synthetic_text,prompt_tokens=16,output_tokens=8"),
        *("--constraint", "kind=max_requests,count=5", "--output", "kind=json,path=result.json"),
        cwd=tmp_path,
    )
    [result] = json.loads((tmp_path / "result.json").read_text())["benchmarks"]
    totals = result["metrics"]["request_totals"]
    assert (totals["successful"], totals["errored"]) == (5, 0)


@pytest.mark.skipif(not shutil.which("vllm"), reason="vllm is not on PATH")
@pytest.mark.parametrize(
    ("backend", "path"), [("openai", "/v1/completions"), ("openai-chat", "/v1/chat/completions")]
)
async def test_vllm_bench_serve_completes_all_requests(router, tmp_path, backend, path):
    await run_command(
        *("vllm", "bench", "serve", "--base-url", router.url, "--tokenizer", TOKENIZER),
        *("--backend", backend, "--endpoint", path, "--num-prompts", 5, "--dataset-name", "random"),
        *("--random-input-len", 16, "--random-output-len", 8),
        *("--save-result", "--result-filename", "result.json"),
        cwd=tmp_path,
    )
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["total_output_tokens"] >= 40) == (5, True)
