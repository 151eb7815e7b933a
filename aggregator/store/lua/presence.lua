-- Renews an aggregator's entry in the registry.
--
-- KEYS: aggregators
-- ARGV: id, its packed Presence, then the ids whose entries have run out
redis.call('HDEL', KEYS[1], ARGV[1], unpack(ARGV, 3))  -- First, so that a full server allows it.
return redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
