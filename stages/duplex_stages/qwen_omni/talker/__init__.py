"""The Talker voices the tokens of a reply, having heard what the caller said."""
