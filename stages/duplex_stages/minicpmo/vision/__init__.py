"""MiniCPM-o sees a picture as tiles, each of which becomes a fixed number of embeddings."""
