"""`jaxinfer bench`: fixed workloads, timed in this process or against any OpenAI-compatible server."""
