"""One conversation: its events, its pure core and the actor around it."""
