-- A log is a stream, and a small key called its head that spares an append from querying the stream.
-- The head holds five numbers (for ticks, see redis_events.py):
--   the tick of the last event, or 0 in an empty log
--   the highest tick given out so far
--   the log's size in bytes
--   when the expiry was last set
--   the epoch in which the last event was written (see redis_epoch.py)
local HEAD = '<ddddd'
local epoch = tonumber(ARGV[#ARGV])

local function read_head(value)
  if not value then return 0, 0, 0, 0, 0 end
  -- Earlier versions wrote no epoch. It is read as 0, which matches no server.
  if #value == 32 then value = value .. struct.pack('<d', 0) end
  return struct.unpack(HEAD, value)
end
