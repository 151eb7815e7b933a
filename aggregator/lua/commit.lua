-- Renews the lease and applies one commit: all of it, or none.
--
-- KEYS: lease, meta, snapshots, then every other key that the commands touch
-- ARGV: token, the last commit's number, how many entries the caller holds, lease in ms, group,
--       one letter for each key's type, then for each command its length and its words
-- Returns: {"ok", the time in ms}, or {"fenced", why}
local lease, meta, snapshots = KEYS[1], KEYS[2], KEYS[3]
local FIRST_COMMAND = 7
local TYPES = {h = 'hash', x = 'stream', z = 'zset', s = 'set', t = 'string'}

-- A script can't be rolled back, so every check comes before the first write.
if redis.call('HGET', lease, 'token') ~= ARGV[1] then
  return {'fenced', 'another aggregator has taken the lease'}
end
if (redis.call('HGET', meta, 'commit') or '0') ~= ARGV[2] then
  return {'fenced', 'the server has lost a commit'}
end
-- XREADGROUP is not fenced: a former owner that was paused can still take an entry.
if redis.call('XPENDING', snapshots, ARGV[5])[1] ~= tonumber(ARGV[3]) then
  return {'fenced', 'an entry was delivered elsewhere'}
end
for i, key in ipairs(KEYS) do
  local found = redis.call('TYPE', key)['ok']
  if found ~= 'none' and found ~= TYPES[string.sub(ARGV[6], i, i)] then
    return redis.error_reply('WRONGTYPE ' .. key .. ' is a ' .. found .. '; delete that key')
  end
end
local checked, at = {}, FIRST_COMMAND
while redis.acl_check_cmd and at <= #ARGV do  -- fakeredis has no ACLs.
  local name, last = ARGV[at + 1], at + ARGV[at]
  if not checked[name] and not redis.acl_check_cmd(unpack(ARGV, at + 1, last)) then
    return redis.error_reply('NOPERM this user may not run ' .. name .. ' on ' .. ARGV[at + 2])
  end
  checked[name], at = true, last + 1
end

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
redis.call('HDEL', lease, 'until')  -- A full server allows a script whose first write deletes.
redis.call('HSET', lease, 'until', string.format('%.0f', now + ARGV[4]))
at = FIRST_COMMAND
while at <= #ARGV do
  local last = at + ARGV[at]
  -- Someone may have deleted a result that is to be archived.
  if ARGV[at + 1] ~= 'RENAME' or redis.call('EXISTS', ARGV[at + 2]) == 1 then
    redis.call(unpack(ARGV, at + 1, last))
  end
  at = last + 1
end
return {'ok', now}
