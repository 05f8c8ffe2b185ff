"""The front ends of jaxinfer: the HTTP server, batch jobs and the `jaxinfer` command."""
