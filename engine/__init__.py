"""zeroloop: the parts of a training loop that are easy to get wrong across ranks. Recipes own the loop itself."""
