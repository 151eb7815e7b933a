"""Every command and Lua script that an aggregator sends to Redis."""
