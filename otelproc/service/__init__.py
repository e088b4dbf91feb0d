"""The component graph, pipelines, queues and the status server."""
