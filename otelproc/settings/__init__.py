"""The base config model, YAML files and shared value types."""
