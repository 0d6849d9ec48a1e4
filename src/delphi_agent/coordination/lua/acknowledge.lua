local queue, group, ticket = KEYS[1], ARGV[1], ARGV[2]
redis.call('XACK', queue, group, ticket)
redis.call('XDEL', queue, ticket)
