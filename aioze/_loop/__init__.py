"""The poller, its adapters to asyncio and trio, and worker threads."""
