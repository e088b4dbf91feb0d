"""HTML pages, rendered from reports."""
