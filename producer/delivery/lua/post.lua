-- Stores a bulletin behind the server's time in milliseconds, which has 13 digits.
--
-- KEYS: the board
-- ARGV: the bulletin's name, its bytes
local time = redis.call('TIME')
local now = string.format('%013.0f', time[1] * 1000 + math.floor(time[2] / 1000))
-- A full server allows a script whose first write deletes. So it replaces, but takes nothing new.
if redis.call('HGET', KEYS[1], ARGV[1]) then
  redis.call('HDEL', KEYS[1], ARGV[1])
end
return redis.call('HSET', KEYS[1], ARGV[1], now .. ARGV[2])
