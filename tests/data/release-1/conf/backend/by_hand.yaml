# @package backend.by_hand
variant: null
search: null
by_hand: true
targets:
  cpu: {module: users_backends}
