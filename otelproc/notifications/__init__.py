"""Delivery of messages to people, by mail or webhook."""
