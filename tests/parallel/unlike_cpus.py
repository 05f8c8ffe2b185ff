"""The `jaxinfer` command on CPU processes that behave, in some respects, as an accelerator's do.

python -m tests.parallel.unlike_cpus BEHAVIOUR[,BEHAVIOUR] COMMAND ...
"""

import sys

import jax
from jax._src import compiler
from jax._src.distributed import global_state
from jaxinfer_serving.cli import main

from jaxinfer.engine.engine import Engine
from tests.kernels import faults


def tpu_numbering():
    """`jax.process_index()` is not the number that the process joined with."""
    initialize = jax.distributed.initialize

    def initialize_reversed(**settings):
        initialize(**settings)
        joined_as = global_state.process_id
        global_state.process_id = global_state.num_processes - 1 - joined_as
        assert jax.process_index() != joined_as  # this also starts the back end, which keeps the number
        global_state.process_id = joined_as

    jax.distributed.initialize = initialize_reversed


def gpu_tuning():
    """Each compilation of a program for all the hosts waits until every host compiles it too."""
    compile_and_load = compiler.backend_compile_and_load

    def compile_together(backend, module, devices, *rest):
        if not devices.is_fully_addressable:
            name, client = module.operation.attributes["sym_name"].value, global_state.client
            client.key_value_set(f"{name}/{global_state.process_id}", "tuned", allow_overwrite=True)
            for process in range(global_state.num_processes):
                client.blocking_key_value_get(f"{name}/{process}", 60_000)
        return compile_and_load(backend, module, devices, *rest)

    compiler.backend_compile_and_load = compile_together
    jax.default_backend = lambda: "gpu"


def faulty_follower():
    """Kernels are checked at the start, and the attention kernel is wrong on the last host alone."""
    faults.check_at_start(setattr)
    if sys.argv[sys.argv.index("--process-id") + 1] != "0":
        faults.attention_misses_a_key(setattr)


def no_warm_up():
    """Only to save time: a server compiles no more than its requests need."""
    Engine.warm_up = lambda self, progress: None


if __name__ == "__main__":
    for behaviour in sys.argv[1].split(","):
        globals()[behaviour]()
    main(sys.argv[2:])
