-- Renews the lease of a run that has had no snapshot for a while, if nothing else needs doing.
--
-- KEYS: lease, meta, snapshots, beats, marks, probe
-- ARGV: token, the last commit's number, group, lease in ms, silence in ms, for how many ms a
--       refusal for lack of memory counts
-- Returns: how many processes are heard from, or 0 if its aggregator must look at the run
local lease, meta, snapshots, beats, marks, probe = unpack(KEYS)
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local is_ours = redis.call('HGET', lease, 'token') == ARGV[1]
  and (redis.call('HGET', meta, 'commit') or '0') == ARGV[2]
  and redis.call('XPENDING', snapshots, ARGV[3])[1] == 0
-- The probe writes nothing, and fails on a full server.
if not is_ours or redis.pcall('SET', probe, '', 'XX')
  or tonumber(redis.call('HGET', marks, ':full') or '0') + ARGV[6] > now then
  return 0
end
redis.call('HSET', lease, 'until', string.format('%.0f', now + ARGV[4]))

local heard, since = 0, now - ARGV[5]
for _, beat in ipairs(redis.call('HVALS', beats)) do
  if tonumber(beat) > since then
    heard = heard + 1
  end
end
return heard
