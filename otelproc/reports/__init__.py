"""The report model, its renderers (table, JSON and CSV), and the reports that the commands print."""
