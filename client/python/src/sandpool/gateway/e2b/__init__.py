"""E2B's API: its REST routes, and those that its SDK expects of a server inside each sandbox."""
