"""Each stage is tried by itself: sample jobs run through it, and their answers are compared."""
