-- Takes the lease on a run, and makes sure that its consumer group exists.
--
-- The lease is a hash with an end time, not an expiring key: an owner whose merge outlasts it can
-- still commit if nobody else has come, and no eviction policy removes it.
--
-- KEYS: lease, snapshots
-- ARGV: token, owner, lease in ms, group, "1" to take it from a live owner
-- Returns: "claimed", "busy", or "absent" for a run with no stream
local lease, snapshots = KEYS[1], KEYS[2]
if redis.call('EXISTS', snapshots) == 0 then
  return 'absent'
end

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local held = redis.call('HMGET', lease, 'owner', 'until')
if held[1] and held[1] ~= ARGV[2] and tonumber(held[2]) > now and ARGV[5] ~= '1' then
  return 'busy'
end

redis.call('DEL', lease)  -- A full server allows a script whose first write deletes.
redis.call('HSET', lease, 'token', ARGV[1], 'owner', ARGV[2],
  'until', string.format('%.0f', now + ARGV[3]))
redis.pcall('XGROUP', 'CREATE', snapshots, ARGV[4], '0')  -- BUSYGROUP is the usual answer.
return 'claimed'
