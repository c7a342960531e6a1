"""An event loop whose time is simulated, so that the machine's speed decides nothing."""

import asyncio
import selectors


class VirtualTime(selectors.DefaultSelector):
    """Jumps to the loop's next timer, in place of waiting for it."""

    now = 0.0

    def select(self, timeout=None):
        self.now += timeout
        return []

    def run(self, coroutine):
        loop = asyncio.SelectorEventLoop(self)
        loop.time = lambda: self.now
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(coroutine)
