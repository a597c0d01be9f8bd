import subprocess
import sys

# Each round leaves a thread-local as garbage, and lets a collection start at another allocation.
COLLECTING_AT_EVERY_MOMENT = """
import gc, socket, threading, time
from tfx_convoy.run import events
from tfx_convoy.training.process.agent_client import AgentClient

ours, agents = socket.socketpair()
client = AgentClient(events.Channel(ours, events.event_parser()), set(), [])
gc.freeze()
for allocations in range(1, 30):
    threading.Thread(target=lambda: time.sleep(60), daemon=True).start()
    gc.collect()
    cycle = [threading.local()]
    cycle.append(cycle)
    del cycle
    gc.set_threshold(gc.get_count()[0] + allocations)
    client._heartbeat()
    gc.set_threshold(700)
"""


def test_a_garbage_collection_during_a_heartbeat_does_not_lock_the_interpreter():
    subprocess.run([sys.executable, "-c", COLLECTING_AT_EVERY_MOMENT], check=True, timeout=60)
