"""`inferlane simulate`: one simulated engine, to try the router or a cluster without a GPU."""

import asyncio
import signal
from typing import Any, get_args

import click
import uvloop

from router.simulator.engine import SimulatedEngine
from router.simulator.options import GPU, EngineOptions, Flavor, Role, VllmConnector


@click.command(context_settings={"show_default": True})
@click.option("--host", default="127.0.0.1", help="Address to listen on.")
@click.option(
    "--port",
    default=8000,
    type=click.IntRange(0, 65535),
    help="Port to listen on. 0 selects a free port.",
)
@click.option("--model", default="demo", help="Name of the served model.")
@click.option("--lora", "adapters", multiple=True, help="Name of a loaded adapter. Repeatable.")
@click.option(
    "--engine",
    "flavor",
    default="vllm",
    type=click.Choice(get_args(Flavor)),
    help="The engine whose metrics and errors are simulated. vllm-v0 has vLLM's old metric names.",
)
@click.option("--api-key", help="Bearer token that every /v1 request must carry.")
@click.option(
    "--speed",
    default=1.0,
    type=click.FloatRange(min=0, min_open=True),
    help="Speed relative to a GPU. inf responds without delay.",
)
@click.option("--role", type=click.Choice(get_args(Role)), help="Role in a prefill/decode pair.")
@click.option(
    "--kv-connector",
    "connector",
    default="nixl",
    type=click.Choice(get_args(VllmConnector)),
    help="KV transfer protocol of a vLLM pair.",
)
@click.option(
    "--kv-events-port",
    type=click.IntRange(1, 65535),
    help="Publish KV cache events on this port. Requires the kv-events extra.",
)
def simulate(host: str, port: int, speed: float, **flags: Any) -> None:
    """Run one simulated inference engine."""
    has_latency = speed < float("inf")
    options = (
        EngineOptions(hardware=GPU, speed=speed, **flags) if has_latency else EngineOptions(**flags)
    )
    uvloop.run(_serve(SimulatedEngine(options, host, port)))


async def _serve(engine: SimulatedEngine) -> None:
    stopping = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, stopping.set)
    try:
        await engine.start()
    except OSError as error:
        message = f"cannot listen on {engine.host} port {engine.port}: {error.strerror}"
        raise click.ClickException(message) from None
    except ModuleNotFoundError:
        raise click.ClickException("--kv-events-port needs inferlane[kv-events]") from None
    click.echo(f"Simulating {engine.options.model} at {engine.url}")
    await stopping.wait()
    await engine.stop()
