-- The store knows what is queued, so an offer that is cut or expires only delays its run.
redis.call('XADD', KEYS[1], 'MAXLEN', '~', 100000, '*', FORMAT, ARGV[1])
redis.call('PEXPIRE', KEYS[1], LOG_AGE_MS)
