"""The ASGI app and one codec per wire protocol."""
