"""How many recurrent states an engine has room for: one for each slot, and the prefix cache's snapshots."""

from dataclasses import replace

from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.sizes import Sizes

SHARE = 0.5  # of what the weights leave free. The rest is for pages
CPU_BYTES = 1 << 30  # a CPU's memory is shared with everything else
FEWEST_SNAPSHOTS, USUAL_SNAPSHOTS = 2, 16


def share_out_states(sizes: Sizes, options: EngineOptions, row_bytes: int, free: int | None, on_cpu: bool) -> Sizes:
    """Slots get up to two thirds of the rows, or what `max_num_seqs` asks for. Snapshots get up to two a slot."""
    limits = ([] if free is None else [int(SHARE * free)]) + ([CPU_BYTES] if on_cpu or free is None else [])
    rows = min(limits) // max(row_bytes, 1) - 1  # less the spare slot's
    seqs = options.max_num_seqs or max(1, min(sizes.max_num_seqs, 2 * rows // 3 if options.prefix_cache else rows))
    snapshots = max(FEWEST_SNAPSHOTS, min(rows - seqs, max(2 * seqs, USUAL_SNAPSHOTS)))
    return replace(sizes, max_num_seqs=seqs, snapshots=snapshots if options.prefix_cache else 0)
