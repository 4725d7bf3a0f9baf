"""The controller process, which tracks the rows, leases them to consumers and enforces the capacity."""
