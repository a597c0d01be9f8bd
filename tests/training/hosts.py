"""Groups of reducers in this process, each member of which is used from a thread of its own."""

from concurrent.futures import ThreadPoolExecutor

from tfx_convoy.agent.node import free_ports
from tfx_convoy.training.collectives import sockets
from tfx_convoy.training.collectives.shared_memory import SharedMemory


def on_threads(work, members):
    with ThreadPoolExecutor(len(members)) as pool:
        return list(pool.map(work, members))


def connections(size):
    addresses = [f"127.0.0.1:{port}" for port in free_ports(size)]
    return on_threads(lambda rank: sockets.connect_all(addresses, rank, b"secret"), range(size))


def in_memory(folder, size):
    return [SharedMemory(folder, rank, size) for rank in range(size)]


def over_sockets(_, size):
    return [*map(sockets.Sockets, connections(size))]


def in_nodes_of_two(folder, size):
    nodes = [each for node in range(size // 2) for each in in_memory(folder / str(node), 2)]
    return [*map(sockets.NodesFirst, connections(size), nodes)]
