"""Qwen3-TTS and Qwen3-Omni speak in the same way, and share these parts.

A Talker reads one position for each frame of sound: the sum of the last frame's codes and one row
of text. It draws the next frame's first code, a small predictor draws the rest, and the codec's
stage turns the frame into samples.
"""
