"""How a process finds the other hosts of its job."""

from dataclasses import dataclass, field

from jaxinfer.errors import InvalidOption


@dataclass(frozen=True, kw_only=True)
class ClusterOptions:
    distributed: bool = field(default=False, metadata={"help": "Find the other hosts of a TPU pod or a Slurm job."})
    coordinator: str | None = field(default=None, metadata={"help": "HOST:PORT of process 0, on other clusters."})
    num_processes: int | None = field(default=None, metadata={"help": "With --coordinator: how many there are."})
    process_id: int | None = field(default=None, metadata={"help": "With --coordinator: which one this is, from 0."})

    def __post_init__(self) -> None:
        count, index = self.num_processes, self.process_id
        if (self.coordinator, count, index) == (None, None, None):
            return
        if self.coordinator is None or count is None or index is None:
            raise InvalidOption("--coordinator, --num-processes and --process-id go together; give all three")
        host, _, port = self.coordinator.rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise InvalidOption(f"--coordinator {self.coordinator} must be HOST:PORT")
        if not 0 <= index < count:
            raise InvalidOption(f"--process-id {index} must be at least 0 and less than --num-processes {count}")

    @property
    def enabled(self) -> bool:
        return self.distributed or self.coordinator is not None
