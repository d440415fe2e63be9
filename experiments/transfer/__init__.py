"""Transfer learning: boosted stumps over several layers of a pretrained network."""
