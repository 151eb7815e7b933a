-- Gives a run's name to the ranks of one launch, once to each.
--
-- KEYS: claim, marks, beats
-- ARGV: the launch, the rank, for how many ms back a claim can be this launch's (-1: any),
--       the ms after which a heartbeat is overdue, "1" if history has the run, "1" to resume it,
--       the last step that a resume keeps
-- Returns: "new" | "resumed" | "taken", the last step as the launch's first rank gave it, and 1 if
--          this is that rank
local claim, marks, beats = unpack(KEYS)
local launch, rank, window, silence = ARGV[1], 'rank:' .. ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local in_history, resumes, kept = ARGV[5] == '1', ARGV[6] == '1', ARGV[7]
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function get(field)
  return redis.call('HGET', claim, field)
end

local function is_recent()
  if window < 0 or tonumber(get('at')) >= now - window then
    return true
  end
  local heard = redis.call('HGETALL', beats)
  for i = 2, #heard, 2 do
    if tonumber(heard[i]) > now - silence then
      return true
    end
  end
  return false
end

local turn = get('turn')  -- Counts the run's launches.
if get('launch') == launch and get(rank) ~= turn and is_recent() then
  redis.call('HSET', claim, rank, turn)
  return {get('outcome'), get('kept'), 0}
end
local exists = turn or in_history or #redis.call('HGETALL', marks) > 0
if exists and not resumes then
  return {'taken', kept, 0}
end
local outcome = exists and 'resumed' or 'new'
turn = string.format('%.0f', tonumber(turn or '0') + 1)
redis.call('HSET', claim, 'launch', launch, 'turn', turn, rank, turn, 'outcome', outcome,
  'kept', kept, 'at', string.format('%.0f', now))
return {outcome, kept, 1}
