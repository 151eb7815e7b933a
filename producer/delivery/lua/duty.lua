-- Gives a process the duty of reading its host, unless another has it.
--
-- KEYS: hosts
-- ARGV: the duty's field, the host's field, process, for how many ms, "1" to fetch the series
-- Returns: for how many more ms another process has it, or 0; the host's series, or ""
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local ends, holder = string.match(redis.call('HGET', KEYS[1], ARGV[1]) or '', '^(%d+) (.*)')
if holder and holder ~= ARGV[3] and tonumber(ends) > now then
  return {tonumber(ends) - now, ''}
end
redis.call('HDEL', KEYS[1], ARGV[1])  -- A full server allows a script whose first write deletes.
redis.call('HSET', KEYS[1], ARGV[1], string.format('%.0f ', now + ARGV[4]) .. ARGV[3])
return {0, ARGV[5] == '1' and redis.call('HGET', KEYS[1], ARGV[2]) or ''}
