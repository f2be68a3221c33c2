"""`duplex check` proves a config on this machine, and says how many callers it holds."""
