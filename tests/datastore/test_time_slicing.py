import asyncio
import time

from datastore.time_slicing import TimeSlicer


async def test_time_slicer_yields_to_other_tasks_during_long_work():
    other_task, slicer = asyncio.create_task(asyncio.sleep(0)), TimeSlicer()
    for _ in range(5):
        time.sleep(0.002)
        await slicer.yield_if_due()
    assert other_task.done()
