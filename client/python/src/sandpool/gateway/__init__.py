"""`sandpool-gateway`: the APIs of E2B and Arrakis over HTTP. docs/gateway.md is the manual."""
