-- Stores the locations of responses, and bounds their number so that they cannot fill the server.
-- At the bound it evicts the oldest record of the tenant that has the most.
--
-- KEYS[1]  a sorted set: each tenant's number of records
-- KEYS[2]  a sorted set: when each tenant's newest record expires
-- KEYS[3]  the number of records of all tenants
-- ARGV     the records' key prefix, the key prefix of each tenant's list of records, their TTL, and
--          then for each record: its tenant, its key, and its value
local BYTES_PER_RECORD = 1024 -- Of maxmemory. A typical record takes 300, which leaves space for quota.
local MAX_RECORDS_WITHOUT_MAXMEMORY = 2 ^ 19

local counts, expiries, total_key = KEYS[1], KEYS[2], KEYS[3]
local record_prefix, list_prefix, ttl = ARGV[1], ARGV[2], tonumber(ARGV[3])
local now = tonumber(redis.call('TIME')[1])

local info = redis.pcall('INFO', 'memory')
local max_bytes = type(info) == 'string' and tonumber(info:match('\nmaxmemory:(%d+)')) or 0
local max_records = max_bytes > 0 and max_bytes / BYTES_PER_RECORD or MAX_RECORDS_WITHOUT_MAXMEMORY
local total = tonumber(redis.call('GET', total_key)) or 0

local function remove_tenant(tenant)
  total = math.max(0, total - (tonumber(redis.call('ZSCORE', counts, tenant)) or 0))
  redis.call('ZREM', counts, tenant)
  redis.call('ZREM', expiries, tenant)
  redis.call('UNLINK', list_prefix .. tenant)
end

local function evict_record()
  local tenant = redis.call('ZREVRANGE', counts, 0, 0)[1]
  if not tenant then
    total = 0
    return
  end
  local key = redis.call('LPOP', list_prefix .. tenant)
  if key then
    redis.call('DEL', record_prefix .. key)
    redis.call('ZINCRBY', counts, -1, tenant)
    total = total - 1
  end
  if redis.call('EXISTS', list_prefix .. tenant) == 0 then
    remove_tenant(tenant)
  end
end

for _, tenant in ipairs(redis.call('ZRANGEBYSCORE', expiries, '-inf', now, 'LIMIT', 0, #ARGV)) do
  remove_tenant(tenant)
end

for i = 4, #ARGV, 3 do
  local tenant, key = ARGV[i], ARGV[i + 1]
  if total >= max_records then
    evict_record()
  end
  -- Above maxmemory the server rejects this, unless the script has already evicted or written.
  if redis.call('SET', record_prefix .. key, ARGV[i + 2], 'EX', ttl, 'NX') then
    redis.call('RPUSH', list_prefix .. tenant, key)
    redis.call('EXPIRE', list_prefix .. tenant, ttl)
    redis.call('ZINCRBY', counts, 1, tenant)
    redis.call('ZADD', expiries, now + ttl, tenant)
    total = total + 1
  end
  if total > max_records + 1 then -- maxmemory was lowered.
    evict_record()
  end
end

redis.call('SET', total_key, total, 'EX', ttl)
redis.call('EXPIRE', counts, ttl)
redis.call('EXPIRE', expiries, ttl)
