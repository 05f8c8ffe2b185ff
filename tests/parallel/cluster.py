"""One command run as several real processes, which meet on a loopback port."""

import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager

from tests.serving.servers import ROOT, Client, command, until

PATIENCE = 600


class Cluster:
    def __init__(self, folder, processes):
        self.folder, self.processes = folder, processes

    def log(self, index):
        return (self.folder / f"log-{index}").read_text()

    def exits(self, patience=PATIENCE):
        return [process.wait(patience) for process in self.processes]

    def until(self, condition):
        """Every process must be running meanwhile."""

        def checked():
            for index, process in enumerate(self.processes):
                assert process.poll() is None, self.log(index)
            return condition()

        return until(checked, PATIENCE)

    def client(self):
        return Client(self.until(lambda: re.search(r"Ready: chat at (\S+)/,", self.log(0)))[1])


@contextmanager
def cluster(
    folder, *arguments, hosts=2, devices=2, last_host=(), settings=lambda index: {}, behaviour=None, folders=None
):
    """Each host may have its own environment `settings` and working folder. `last_host` has arguments for that one.

    `behaviour` names functions of `unlike_cpus`, with commas between them.
    """
    folder.mkdir(exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    processes = []
    try:
        for index in range(hosts):
            place = ["--coordinator", coordinator, "--num-processes", hosts, "--process-id", index] * (hosts > 1)
            line = command(*arguments, *place, *(last_host if index == hosts - 1 else ()))
            if behaviour:
                line[:3] = [sys.executable, "-m", "tests.parallel.unlike_cpus", behaviour]
            own = {"cwd": folders[index] if folders else ROOT, "env": environment | settings(index)}
            with (folder / f"log-{index}").open("w") as log:
                processes.append(subprocess.Popen(line, stdout=log, stderr=log, **own))
        yield Cluster(folder, processes)
    finally:
        for process in processes:
            process.kill()
            process.wait()
