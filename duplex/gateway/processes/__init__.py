"""With several gateways, each is a process, and a supervisor runs them beside the stages."""
