-- All limits of one route or tenant, in one hash so that they change together. Mirrors buckets.py.
-- Replicas of different versions share the hash, so no field may change its name or meaning.
local names = { 'input', 'output', 'requests' }

-- Returns the hash's numeric fields, this replica's requests in flight, the other replicas', and
-- the latest expiry of their leases. Each replica's field holds "<count> <expiry>".
local function load_hash(key, now, replica)
  local stored, own, others, last_expiry = {}, 0, 0, now
  local fields = redis.call('HGETALL', key)
  for i = 1, #fields, 2 do
    local count, expiry = string.match(fields[i + 1], '^(%d+) (%S+)$')
    if not count then
      stored[fields[i]] = tonumber(fields[i + 1])
    elseif fields[i] == replica then
      own = tonumber(count)
    elseif tonumber(expiry) > now then
      others, last_expiry = others + count, math.max(last_expiry, tonumber(expiry))
    else
      redis.call('HDEL', key, fields[i])
    end
  end
  return stored, own, others, last_expiry
end

local function resize_buckets(levels, limits, waived, quota)
  for i = 1, 3 do
    if quota[i] == 0 then
      levels[i], waived[i] = 0, 0
    elseif quota[i] ~= limits[i] then
      local exact = levels[i] - waived[i] + quota[i] - limits[i]
      levels[i] = math.max(exact, math.min(levels[i], 0))
      waived[i] = levels[i] - exact
    end
    limits[i] = quota[i]
  end
end

-- Applies one command. Returns whether it was granted, the three levels under the command's quota,
-- and the requests that were in flight before it.
--
-- command[1]     'take', 'charge', 'read', or 'cap', which lowers the levels to the amounts
-- command[2..6]  the Quota
-- command[7..9]  the amounts of input, output and requests
-- command[10]    this replica's requests in flight, or -1 to keep the stored count. It is absent
--                where they are not limited
local function apply_command(key, command, now, replica, lease)
  local action, max_in_flight, reported = command[1], command[6], command[10]
  local quota = { command[2], command[3], command[5] }
  local amounts = { command[7], command[8], command[9] }
  local stored, own, others, last_expiry = load_hash(key, now, replica)
  if reported and reported >= 0 then
    own = reported
  end

  local levels, limits, waived, seconds = {}, {}, {}, stored.seconds or command[4]
  local units = math.max(0, now - (stored.updated or now)) / seconds
  for i, name in ipairs(names) do
    limits[i] = stored[name .. '_limit'] or quota[i]
    levels[i] = math.min(limits[i], (stored[name] or limits[i]) + units * limits[i])
    waived[i] = levels[i] < limits[i] and stored[name .. '_waived'] or 0
  end

  -- A charge may come from a request that began before an edit, so it stores no new quota.
  if action ~= 'charge' then
    seconds = command[4]
    resize_buckets(levels, limits, waived, quota)
  end

  local in_flight = own + others
  if action == 'read' then
    return false, levels, in_flight
  end
  local granted = action ~= 'take'
    or (limits[1] == 0 or levels[1] >= amounts[1])
    and (limits[2] == 0 or levels[2] >= 1)
    and (limits[3] == 0 or levels[3] >= 1)
    and (max_in_flight == 0 or in_flight < max_in_flight)

  local seconds_until_full = 0
  local changes = { 'seconds', seconds, 'updated', string.format('%.6f', now) }
  local function set_field(field, value)
    changes[#changes + 1] = field
    changes[#changes + 1] = value
  end
  for i, name in ipairs(names) do
    if limits[i] > 0 then
      if action == 'cap' then
        levels[i] = math.min(levels[i], amounts[i])
      elseif granted then
        levels[i] = math.min(limits[i], levels[i] - amounts[i])
      end
      seconds_until_full = math.max(seconds_until_full, (limits[i] - levels[i]) / limits[i] * seconds)
    end
    if name ~= 'requests' or limits[i] > 0 or stored.requests then -- A route's hash has none.
      set_field(name, levels[i])
      set_field(name .. '_limit', limits[i])
      set_field(name .. '_waived', waived[i])
    end
  end

  if reported then
    own = own + (action == 'take' and granted and 1 or 0)
    if own > 0 then
      set_field(replica, string.format('%d %.3f', own, now + lease))
      last_expiry = math.max(last_expiry, now + lease)
    else
      redis.call('HDEL', key, replica)
    end
  end

  redis.call('HSET', key, unpack(changes))
  -- A missing key means full buckets. The key lives until its debt is repaid and its leases expire.
  local ttl = math.max(seconds_until_full, last_expiry - now)
  redis.call('EXPIRE', key, math.min(math.ceil(ttl) + 1, 2147483647))
  resize_buckets(levels, limits, waived, quota)
  return granted, levels, in_flight
end
