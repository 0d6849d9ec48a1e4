-- uses: clock
-- A sorted set of the requests in the window, by time. Returns the microseconds to wait.
local requests, limit, window = KEYS[1], tonumber(ARGV[1]), RATE_WINDOW_MS * 1000

redis.call('ZREMRANGEBYSCORE', requests, '-inf', digits(now - window))
local count = redis.call('ZCARD', requests)
if count >= limit then
  local time = redis.call('ZRANGE', requests, count - limit, count - limit, 'WITHSCORES')[2]
  return (time or now) + window - now
end
redis.call('ZADD', requests, digits(now), string.format('%d-%d', now, count))
redis.call('PEXPIRE', requests, RATE_WINDOW_MS)
return 0
