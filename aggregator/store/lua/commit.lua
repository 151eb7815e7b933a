-- Renews the lease and applies one commit: all of it, or none.
--
-- KEYS: lease, meta, snapshots, then every other key that the commands touch
-- ARGV: token, the last commit's number, how many entries the caller holds, lease in ms, group,
--       one letter for each key's type, the commands, and then their words that can't be a line.
--       The commands are lines: each one's length, then its words. An empty line is the next of those
-- Returns: {"ok", the time in ms}, or {"fenced", why}
local lease, meta, snapshots = KEYS[1], KEYS[2], KEYS[3]
local TYPES = {h = 'hash', x = 'stream', z = 'zset', s = 'set', t = 'string'}

local commands, apart, next_line = {}, 7, string.gmatch(ARGV[7], '([^\n]*)\n')
for length in next_line do
  local command = {}
  for i = 1, tonumber(length) do
    local word = next_line()
    if word == '' then
      apart = apart + 1
      word = ARGV[apart]
    end
    command[i] = word
  end
  commands[#commands + 1] = command
end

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
local checked = {}
for _, command in ipairs(redis.acl_check_cmd and commands or {}) do  -- fakeredis has no ACLs.
  local name = command[1]
  if not checked[name] and not redis.acl_check_cmd(unpack(command)) then
    return redis.error_reply('NOPERM this user may not run ' .. name .. ' on ' .. command[2])
  end
  checked[name] = true
end

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
redis.call('HDEL', lease, 'until')  -- A full server allows a script whose first write deletes.
redis.call('HSET', lease, 'until', string.format('%.0f', now + ARGV[4]))
for _, command in ipairs(commands) do
  redis.call(unpack(command))
end
return {'ok', now}
