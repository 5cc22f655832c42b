"""`sandpool-mcp`: sandboxes as tools for a model. docs/mcp.md is the manual."""
