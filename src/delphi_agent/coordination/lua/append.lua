-- uses: clock head logs
-- KEYS: every batch's lease, then every head, then every stream.
-- ARGV: the origin, then three for each batch: its lease's value; its cursor, count and lease's epoch; its events.
-- Returns two ticks for each batch, the one before it and its last, or -1 twice if it is refused.
local KEYS, ARGV = KEYS, ARGV
local batches, origin = #KEYS / 3, ARGV[1]
local ticks, written = {}, {}

-- Each redis.call has a fixed cost, so look up many batches at once. `unpack` limits how many.
for from = 1, batches, 1000 do
  local to = math.min(from + 999, batches)
  local leases = redis.call('MGET', unpack(KEYS, from, to))
  local heads = redis.call('MGET', unpack(KEYS, batches + from, batches + to))
  local watchers = redis.call('PUBSUB', 'NUMSUB', unpack(KEYS, 2 * batches + from, 2 * batches + to))
  for i = from, to do
    local n = i - from + 1
    local previous, last, head
    local cursor, count, taken_in = struct.unpack('<dI4d', ARGV[3 * i])
    -- A lease from another epoch came back with old data, and its holder may have been replaced since.
    if leases[n] == ARGV[3 * i - 1] and taken_in == epoch then
      local head_key = KEYS[batches + i]
      previous, last, head = write(
        KEYS[2 * batches + i], head_key, written[head_key] or heads[n],
        cursor, count, ARGV[3 * i + 1], watchers[2 * n] > 0 and origin
      )
      if head then written[head_key] = head end
    end
    ticks[2 * i - 1], ticks[2 * i] = previous or -1, last or -1
  end
end
return ticks
