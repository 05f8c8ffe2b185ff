import os
import signal

# JAX reads these once, so they are set before anything imports it.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

# A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C would then wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)
