"""Adapters for agent frameworks. Each needs the extra of its name; docs/frameworks.md describes them."""
