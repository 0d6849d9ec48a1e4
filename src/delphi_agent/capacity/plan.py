"""Divides what the process has into budgets."""

from delphi_agent.capacity.budget import Budget
from delphi_agent.capacity.limits import HostLimits, read_limits

MB = 1 << 20

SERVER_PART = 0.4  # of the memory, and the sandboxes get the rest
LEAST_FOR_SERVER, MOST_FOR_SERVER = 256 * MB, 4096 * MB  # for each process
IDLE_SERVER = 128 * MB  # the interpreter, and the caches of fixed size
LONG_JOB = 128 * MB  # what file work on 100,000 paths builds up
LEAST_FOR_IMAGES = 128 * MB
MOST_FOR_IMAGES = 1536 * MB  # enough to decode a WebP of 50 million pixels
CONNECTION = 64 << 10  # what a connection costs, with an event stream on it
OWN_DESCRIPTORS = 64  # for the store, Redis and logs
SANDBOX_DESCRIPTORS = 10  # with one command at work in it


class Capacity:
    """The budgets of one node. `workers` is the number of nodes that share these limits."""

    def __init__(self, limits: HostLimits, workers: int = 1) -> None:
        self.limits, self.workers = limits, workers
        server = int(min(max(limits.memory * SERVER_PART / workers, LEAST_FOR_SERVER), MOST_FOR_SERVER))
        spare = server - IDLE_SERVER
        descriptors = max(limits.descriptors - OWN_DESCRIPTORS, 32)

        # Request bodies, transfers, and the lists of files that runs and downloads hold on to.
        self.memory = Budget("memory", spare * 2 // 5, "memory")
        # Apart from that, since a run holds its conversation while it waits for the list of its files.
        self.conversations = Budget("conversation_memory", spare * 2 // 5, "memory for conversations")
        self.long_jobs = Budget("long_file_jobs", max(2, spare // 5 // LONG_JOB), "time for file work")
        self.cache_bytes = min(spare // 16, 100 * MB)  # for each of the two caches of file lists

        # The processes that decode images are brief, so no memory is set aside for them. If the server and
        # the sandboxes need all of theirs at that moment, the kernel kills such a process first.
        images = min(max(limits.memory // 4 // workers, LEAST_FOR_IMAGES), MOST_FOR_IMAGES)
        self.images = Budget("image_memory", images, "memory for images")

        # A stream's run needs a second socket, for its model, so connections get under half.
        self.connections = Budget(
            "connections", min(descriptors * 2 // 5, spare // CONNECTION), "connections"
        )
        self.sandboxes = Budget("sandboxes", max(2, descriptors // 4 // SANDBOX_DESCRIPTORS), "sandboxes")

        # These two are for the whole host. The kernel holds all sandboxes of all workers to them together.
        self.sandbox_memory = max(limits.memory - workers * server, limits.memory // 4)
        self.sandbox_tasks = limits.tasks // 2

    def count_tenants(self) -> int:
        """Those that have a request or a run under way."""
        return len(self.connections.held.keys() | self.conversations.held.keys())


def measure_capacity(memory_limit: int | None = None, workers: int = 1) -> Capacity:
    """`memory_limit` is the operator's, for a host that also runs other programs."""
    limits = read_limits()
    return Capacity(limits._replace(memory=min(limits.memory, memory_limit or limits.memory)), workers)
