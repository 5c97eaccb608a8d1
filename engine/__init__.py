"""zeroloop: the parts of a training loop that are easy to get wrong across ranks. Recipes own the loop itself."""

import sys

from engine import released

sys.meta_path.insert(0, released.Finder())
