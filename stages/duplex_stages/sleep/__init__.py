"""At level 1 of sleep mode, a stage keeps its weights in host memory and frees the rest."""
