-- One step of a scan for the hashes that changed recently.
--
-- ARGV  the cursor, the pattern of the keys, the keys to visit, and the earliest `updated`
-- Returns the next cursor, the server's time in seconds, and the keys.
local cursor, keys = unpack(redis.call('SCAN', ARGV[1], 'MATCH', ARGV[2], 'COUNT', ARGV[3]))
local since, changed = tonumber(ARGV[4]), {}
for _, key in ipairs(keys) do
  if (tonumber(redis.call('HGET', key, 'updated')) or 0) >= since then
    changed[#changed + 1] = key
  end
end
return { cursor, tonumber(redis.call('TIME')[1]), changed }
