"""A voice's weights are written into new graphs, which compute the same sound in less time.

A Piper voice is a VITS model (Kim, Kong and Son, 2021). Only a conversion imports these modules.
"""
