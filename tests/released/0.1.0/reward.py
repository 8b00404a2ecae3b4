import asyncio
import zlib
from pathlib import Path


async def score(solution_str, extra_info):
    """Gives each text a score of its own, and waits for as long as there is a file hold-ROW beside this one."""
    while Path(__file__).with_name(f"hold-{extra_info['index']}").exists():
        await asyncio.sleep(0.02)
    return zlib.crc32(solution_str.encode()) % 1000 / 1000
