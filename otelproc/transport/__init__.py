"""Addresses, TLS, authentication, and HTTP and gRPC endpoints."""
