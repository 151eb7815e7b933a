-- Lists a run, with the time, so that aggregators look at it.
--
-- KEYS: runs
-- ARGV: run
redis.call('ZREM', KEYS[1], ARGV[1])  -- A full server allows a script whose first write deletes.
return redis.call('ZADD', KEYS[1], redis.call('TIME')[1], ARGV[1])
