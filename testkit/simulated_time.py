"""An event loop whose clock jumps to the next timer, so that simulated minutes pass instantly."""

import asyncio
import selectors


class _SimulatedSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "deadlock: all tasks are waiting and no timer is scheduled"
        self.now += timeout
        return []


class _SimulatedLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._simulated_selector = _SimulatedSelector()
        super().__init__(self._simulated_selector)

    def time(self):
        return self._simulated_selector.now


def run_in_simulated_time(coroutine):
    with asyncio.Runner(loop_factory=_SimulatedLoop) as runner:
        return runner.run(coroutine)
