"""A real engine that is light enough for CI: llama.cpp's server with a generated model.

The model has random weights, so it needs no download. Its output is meaningless, but deterministic
at temperature 0. Set ENGINE_URL to use a running engine instead.
"""

import os
import platform

import gguf
import numpy as np
import pytest

from testkit.processes import fetch_url, reserve_ports, run_server
from testkit.tools import TOOLS_DIRECTORY, ToolMissingError, install_packages

HIDDEN_SIZE, HEAD_COUNT, CONTEXT_LENGTH = 64, 4, 4096
WORDS = [f"▁{a}{b}" for a in "bdklmnrst" for b in ("a", "e", "i", "ø", "海")]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content or '' }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def write_model(path):
    token_types = {
        "<unk>": gguf.TokenType.UNKNOWN,
        **dict.fromkeys(("<s>", "</s>"), gguf.TokenType.CONTROL),
    }
    token_types |= {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)}
    token_types |= dict.fromkeys(WORDS, gguf.TokenType.NORMAL)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(CONTEXT_LENGTH)
    writer.add_embedding_length(HIDDEN_SIZE)
    writer.add_feed_forward_length(HIDDEN_SIZE)
    writer.add_block_count(1)
    writer.add_head_count(HEAD_COUNT)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(token_types))
    writer.add_token_types(list(token_types.values()))
    writer.add_token_scores([0.0] * len(token_types))
    writer.add_chat_template(CHAT_TEMPLATE)

    rng = np.random.default_rng(0)
    output = rng.standard_normal((len(token_types), HIDDEN_SIZE), np.float32)
    output[: -len(WORDS)] = 0  # Generate only whole words.
    tensors = {"token_embd": rng.standard_normal(output.shape, np.float32), "output": output}
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        tensors[name] = np.ones(HIDDEN_SIZE, np.float32)
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        tensors[f"blk.0.{name}"] = rng.standard_normal((HIDDEN_SIZE, HIDDEN_SIZE), np.float32) / 4
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _find_or_install_server():
    program = TOOLS_DIRECTORY / "llama" / "bin" / "llama-server"
    try:
        if not program.exists():
            install_packages(TOOLS_DIRECTORY / "llama", ["llama.cpp=*=cpu*"])
    except ToolMissingError as error:
        if os.environ.get("CI", "").lower() == "true" and platform.machine() == "x86_64":
            raise
        pytest.skip(f"conda-forge's llama.cpp could not be installed: {error}")
    return program


@pytest.fixture(scope="module")
def real_engine(tmp_path_factory):
    """Yield the engine's URL."""
    if url := os.environ.get("ENGINE_URL"):
        yield url
        return
    model, [port] = tmp_path_factory.mktemp("llama") / "model.gguf", reserve_ports(1)
    write_model(model)
    command = [
        _find_or_install_server(),
        "--model",
        model,
        "--alias",
        "tiny",
        "--host",
        "127.0.0.1",
    ]
    command += ["--port", port, "--threads", 1, "--parallel", 2, "--ctx-size", 2 * CONTEXT_LENGTH]
    command += ["--offline", "--no-cache-prompt", "--cache-ram", 0, "--n-predict", 32]
    with run_server(command, port, lambda url: fetch_url(f"{url}/health")) as server:
        yield server.url
