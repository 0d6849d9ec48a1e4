-- uses: clock logs
-- KEYS: every batch's lease, then every head, then every stream.
-- ARGV: the origin, then for each batch: its lease's value, its cursor with its count, and its events.
-- Returns two ticks for each batch, the one before it and its last, or -1 twice if it is refused.
local KEYS, ARGV = KEYS, ARGV
local batches, origin = #KEYS / 3, ARGV[1]
local ticks, written = {}, {}

-- A call costs more than the work that it does, so each asks about as many batches as `unpack` allows.
for from = 1, batches, 1000 do
  local to = math.min(from + 999, batches)
  local leases = redis.call('MGET', unpack(KEYS, from, to))
  local heads = redis.call('MGET', unpack(KEYS, batches + from, batches + to))
  local watchers = redis.call('PUBSUB', 'NUMSUB', unpack(KEYS, 2 * batches + from, 2 * batches + to))
  for i = from, to do
    local n = i - from + 1
    local previous, last, head
    if leases[n] == ARGV[3 * i - 1] then
      local head_key = KEYS[batches + i]
      local cursor, count = struct.unpack('<dI4', ARGV[3 * i])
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
