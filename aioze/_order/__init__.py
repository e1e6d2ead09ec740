"""Who waits for whom: commands, hazards, queues and failures. It knows no kind of command."""
