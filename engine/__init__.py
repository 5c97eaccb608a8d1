"""zeroloop: the parts of a training loop that are easy to get wrong across ranks. Recipes own the loop itself."""

import logging
import sys

from engine import released

sys.meta_path.insert(0, released.Finder())

# Every rank would print this on `import deepspeed`; recipes state the device themselves.
logging.getLogger("DeepSpeed").addFilter(lambda record: "Setting accelerator to CPU" not in str(record.msg))
