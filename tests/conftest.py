import os
import signal
from importlib.metadata import version

# JAX reads these once, so they are set before anything imports it.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

# Where quick compiling is asked for, as by `make test`, this saves a third more. Later versions lack the flag.
if "optimization_level=0" in os.environ.get("XLA_FLAGS", "") and version("jaxlib").startswith("0.10."):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

# A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C would then wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)
