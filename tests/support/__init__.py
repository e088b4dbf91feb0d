"""Shared test code: request builders, fake servers, and launchers for real servers."""
