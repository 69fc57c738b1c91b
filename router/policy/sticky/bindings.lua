-- Reads a session's binding, and may write it. Returns the current binding and its TTL in
-- ms, or nothing. Replicas of several releases share these keys, so their form cannot change.
--
-- KEYS[1]  the bucket: a hash from session keys to "<expiry in ms> <binding>"
-- ARGV     the session's key; to write, also: the expected binding, the new one, its
--          ttl in ms, the size of a bucket, and how many bytes of a key name its tenant
local bucket, key, expected, new = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function parse_entry(entry)
  local expiry, binding = string.match(entry or '', '^(%d+) (.*)$')
  return tonumber(expiry) or 0, binding
end

local function evict_entry(tenant_bytes)
  local entries, counts = redis.call('HGETALL', bucket), {[key:sub(1, tenant_bytes)] = 1}
  for i = 1, #entries, 2 do
    local tenant = entries[i]:sub(1, tenant_bytes)
    counts[tenant] = (counts[tenant] or 0) + 1
  end
  local victim, max_count, min_expiry = nil, 0, 0
  for i = 1, #entries, 2 do
    local expiry = parse_entry(entries[i + 1])
    local count = expiry <= now and math.huge or counts[entries[i]:sub(1, tenant_bytes)]
    if count > max_count or (count == max_count and expiry < min_expiry) then
      victim, max_count, min_expiry = entries[i], count, expiry
    end
  end
  redis.call('HDEL', bucket, victim)
end

local entry = redis.call('HGET', bucket, key)
local expiry, binding = parse_entry(entry)
if expiry > now and (not new or (binding ~= expected and binding ~= new)) then
  return {binding, expiry - now} -- The earliest write wins.
elseif not new then
  return false
end

local ttl = tonumber(ARGV[4])
if not entry and redis.call('HLEN', bucket) >= tonumber(ARGV[5]) then
  evict_entry(tonumber(ARGV[6]))
end
redis.call('HSET', bucket, key, string.format('%.0f %s', now + ttl, new))
if redis.call('PTTL', bucket) < ttl then
  redis.call('PEXPIRE', bucket, ARGV[4])
end
return {new, ttl}
