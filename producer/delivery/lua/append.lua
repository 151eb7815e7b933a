-- Appends a process's snapshots at most once each, and records its heartbeat.
--
-- KEYS: snapshots, marks, beats, lease, processes
-- ARGV: process, the sequence number that must be here already, "live" | "closed" | "sync" |
--       "full" (live, and just refused for lack of memory), the last sequence number that was held
--       up, for "sync" what is known of its clock, then each sequence number and snapshot
-- Returns: the mark before, the mark after, the time in ms, whether an aggregator holds the run,
--          and the aggregator's record of the process
local snapshots, marks, beats, lease, processes = unpack(KEYS)
local process, needed, origin = ARGV[1], tonumber(ARGV[2]), ARGV[3]
local last_late, clock = tonumber(ARGV[4]), ARGV[5]

local mark = redis.call('HGET', marks, process) or '0'
local before = tonumber(mark)
-- A lower mark means that the server has lost writes: the process must replay those first.
if before >= needed then
  -- A full server judges a script by its first write. It refuses an XADD but allows a deletion,
  -- even of nothing. That lets in a process to which the aggregator has given a pass.
  local last = #ARGV
  local pass = redis.call('HGET', lease, 'pass:' .. process) or ''
  local from, count = string.match(pass, '(%d+) (%d+)')
  if from == mark and origin ~= 'sync' then
    redis.call('HDEL', marks, '')
    last = math.min(last, 5 + 2 * count)
  end
  for i = 6, last, 2 do
    if tonumber(ARGV[i]) > tonumber(mark) then
      if origin == 'sync' then
        redis.call('XADD', snapshots, '*', 'data', ARGV[i + 1], 'sync', '1', 'clock', clock)
      elseif tonumber(ARGV[i]) <= last_late then
        redis.call('XADD', snapshots, '*', 'data', ARGV[i + 1], 'late', '1')
      else
        redis.call('XADD', snapshots, '*', 'data', ARGV[i + 1])
      end
      mark = ARGV[i]
    end
  end
end

redis.call('HDEL', marks, '')  -- And so a bare heartbeat always gets through.
redis.call('HSET', marks, process, mark)
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
if origin == 'live' or origin == 'full' then
  redis.call('HSET', beats, process, string.format('%.0f', now))
end
if origin == 'full' then
  redis.call('HSET', marks, ':full', string.format('%.0f', now))
end

local served = tonumber(redis.call('HGET', lease, 'until') or '0') > now
return {before, tonumber(mark), now, served and 1 or 0, redis.call('HGET', processes, process) or ''}
