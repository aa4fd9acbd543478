"""A coordinator and its members with no sockets, threads or clock, run in a seeded order.

`network.py` carries their messages, `client.py` keeps to the protocol as a member's connections do,
`member.py` makes calls and checks their results, and `world.py` checks what waits.
"""
