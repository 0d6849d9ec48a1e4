-- Writing to a log. The stream has one entry for each batch of events, under the id of the batch's last event.
--
-- If the log was last written in another epoch, Redis may have lost the events that followed. That place is
-- called a break, and the first entry after it gets the extra field 'break' for readers to find.
local AFTER_BREAK = 1 -- given as the tick before such an entry. No reader's cursor is 1, while it may be 0
local ENTRY_OVERHEAD = 32
local EXPIRY_SET_EVERY = 10000000 -- microseconds; setting it on every append would cost a call

local function entry_id(tick)
  local seq = tick % 1000
  return string.format('%d-%d', (tick - seq) / 1000, seq)
end
local id_of_now = entry_id(now)

-- Cuts the oldest entries, but never the newest. Returns the size that is left.
local function trim(stream, size, newest)
  while true do
    for _, entry in ipairs(redis.call('XRANGE', stream, '-', '+', 'COUNT', 100)) do
      if entry[1] == newest or size <= LOG_TRIMMED_BYTES then
        redis.call('XTRIM', stream, 'MINID', entry[1])
        return size
      end
      size = size - #entry[2][2] - ENTRY_OVERHEAD
    end
    redis.call('XTRIM', stream, 'MAXLEN', redis.call('XLEN', stream) - 100)
  end
end

-- Appends `count` packed events, unless the log ends before `cursor`. They are published if `origin` is given.
-- Returns the tick before them, their last tick and the new head.
local function write(stream, head_key, head, cursor, count, packed, origin)
  local previous, highest, size, expiry_set, written_in = read_head(head)
  if previous < cursor then return end
  if count == 0 then return previous, previous, head end

  local last, id = now, id_of_now
  if highest + count > now then
    last = highest + count
    id = entry_id(last)
  end
  if previous > 0 then
    local added
    if written_in == epoch then
      added = redis.call('XADD', stream, 'NOMKSTREAM', id, FORMAT, packed)
    else
      added = redis.call('XADD', stream, 'NOMKSTREAM', id, FORMAT, packed, 'break', '')
      previous = AFTER_BREAK
    end
    if not added then -- Redis evicted the stream but kept its head
      if cursor > 0 then return end
      previous = 0
    end
  end
  if previous == 0 then
    redis.call('DEL', stream) -- in case Redis evicted the head but kept the stream
    redis.call('XADD', stream, id, FORMAT, packed)
    size, expiry_set = 0, 0
  end
  size = size + #packed + ENTRY_OVERHEAD
  if size > LOG_BYTES then size = trim(stream, size, id) end

  if now - expiry_set < EXPIRY_SET_EVERY then
    head = struct.pack(HEAD, last, last, size, expiry_set, epoch)
    redis.call('SETRANGE', head_key, '0', head) -- keeps the expiry
  else
    head = struct.pack(HEAD, last, last, size, now, epoch)
    redis.call('SET', head_key, head, 'PX', LOG_AGE_MS)
    redis.call('PEXPIRE', stream, LOG_AGE_MS)
  end
  if origin then redis.call('PUBLISH', stream, origin .. struct.pack('<dd', previous, last) .. packed) end
  return previous, last, head
end
