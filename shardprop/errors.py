"""The errors that shardprop raises."""


class ShardingError(ValueError):
    """A layout, mesh or plan that cannot be used. The message names the cause and the fix."""


class MemoryLimitError(ShardingError):
    """No plan was found whose peak is under the memory limit."""
