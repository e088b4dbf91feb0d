"""Time unit conversions. This module has no imports, so that the report commands can load it cheaply."""

NS_PER_MILLISECOND = 1_000_000
NS_PER_SECOND = 1_000_000_000
