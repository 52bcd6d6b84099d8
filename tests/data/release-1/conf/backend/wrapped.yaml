# @package backend.wrapped
variant: null
search: null
by_hand: false
targets:
  cpu: {module: users_backends}
