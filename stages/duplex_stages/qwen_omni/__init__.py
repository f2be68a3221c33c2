"""Qwen3-Omni hears whole turns, sees pictures and calls tools, in three stages.

The Thinker writes the reply, the Talker turns its tokens into frames of codes as they come, and
Code2Wav turns each frame into sound.
"""
