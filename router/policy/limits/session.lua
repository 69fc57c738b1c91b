-- Applies one replica's batch of commands at most once. session.py appends this to buckets.lua.
-- The server's clock is the only one, so the replicas' clocks need not agree.
--
-- KEYS[1]    the sessions: a hash from each replica to "<sequence> <time> <outcome>" of its last batch
-- KEYS[2..]  the hash of each command
-- ARGV[1]    JSON: [replica, sequence, lease, mode, commands]. The mode is 'batch', 'heartbeat',
--            which also reports the server's status, or 'close', which ends the session
--
-- Returns JSON: [outcome, balances, status]. The outcome has a 1 for each command that was granted
-- and a 0 for the others. It is "lost" if the server lacks the replica's previous batch.
local SESSION_TTL = 7 * 86400
local MAX_DEBT = 2 ^ 53

local sessions = KEYS[1]
local replica, sequence, lease, mode, commands = unpack(cjson.decode(ARGV[1]))
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6

local function parse_session(entry)
  local last_sequence, seen_at, outcome = string.match(entry or '', '^(%d+) (%S+) (%w*)$')
  return tonumber(last_sequence) or 0, tonumber(seen_at) or 0, outcome
end

local function count_replicas()
  local entries, count = redis.call('HGETALL', sessions), 0
  for i = 1, #entries, 2 do
    local _, seen_at = parse_session(entries[i + 1])
    if seen_at > now - lease then
      count = count + 1
    elseif seen_at < now - SESSION_TTL then
      redis.call('HDEL', sessions, entries[i])
    end
  end
  return count
end

local function get_memory_state()
  local info = redis.pcall('INFO', 'memory')
  local max_bytes = type(info) == 'string' and tonumber(info:match('\nmaxmemory:(%d+)')) or 0
  if max_bytes == 0 then
    return 'ok'
  elseif not info:find('maxmemory_policy:noeviction', 1, true) then
    return 'evicting'
  end
  return tonumber(info:match('used_memory:(%d+)')) > max_bytes and 'full' or 'ok'
end

local last_sequence, _, outcome = parse_session(redis.call('HGET', sessions, replica))
local balances = {}
if sequence > last_sequence then
  -- Above maxmemory the server rejects a script's writes unless the script has already written.
  -- HDEL is always accepted, so this makes it accept the rest.
  redis.call('HDEL', sessions, replica)
  outcome = 'lost'
  if sequence == last_sequence + 1 then
    outcome = ''
    for i, command in ipairs(commands) do
      local granted, levels, in_flight = apply_command(KEYS[i + 1], command, now, replica, lease)
      outcome = outcome .. (granted and '1' or '0')
      balances[i] = string.format(
        '[%.17g,%.17g,%.17g,%d]',
        math.max(levels[1], -MAX_DEBT),
        math.max(levels[2], -MAX_DEBT),
        math.max(levels[3], -MAX_DEBT),
        in_flight
      )
    end
  end
  if mode ~= 'close' then
    redis.call('HSET', sessions, replica, string.format('%.0f %.3f %s', sequence, now, outcome))
  end
end

local status = 'null'
if mode == 'heartbeat' then
  redis.call('EXPIRE', sessions, SESSION_TTL)
  status = string.format('[%d,"%s"]', math.max(1, count_replicas()), get_memory_state())
end
return string.format('["%s",[%s],%s]', outcome, table.concat(balances, ','), status)
