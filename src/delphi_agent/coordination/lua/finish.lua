-- uses: clock leases head logs
-- Appends a run's last events, once, and frees its lease. Returns the tick before the events (-1 for a repeat)
-- and their last tick. The pool's name follows if a slot was freed for which somebody is in line.
local lease, ending, stream, head_key = unpack(KEYS)
local origin, run_id, count, packed, pool_prefix, line_prefix = unpack(ARGV)

local value, last, head = unpack(redis.call('MGET', lease, ending, head_key))
local previous = -1
if not last then
  previous, last = write(stream, head_key, head, 0, tonumber(count), packed, origin)
  redis.call('SET', ending, digits(last), 'PX', LOG_AGE_MS)
end
local holder, pool = holder_and_pool(value)
if holder == run_id then
  free(lease, pool)
  local pool_name = pool:sub(#pool_prefix + 1)
  if pool ~= '' and redis.call('EXISTS', line_prefix .. pool_name) == 1 then
    return {previous, tonumber(last), pool_name}
  end
end
return {previous, tonumber(last)}
