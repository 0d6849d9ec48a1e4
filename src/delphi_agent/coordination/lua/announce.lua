-- uses: clock leases head logs
-- Appends an event about a queued run. Returns the tick before it and its own tick, or -1 twice if the run has
-- started or ended.
local lease, ending, stream, head_key = unpack(KEYS)
local origin, run_id, count, packed = unpack(ARGV)

local value, ended, head = unpack(redis.call('MGET', lease, ending, head_key))
if ended or holder_and_pool(value) == run_id then return {-1, -1} end
local previous, last = write(stream, head_key, head, 0, tonumber(count), packed, origin)
return {previous, last}
